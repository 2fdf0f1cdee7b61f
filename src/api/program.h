#pragma once

#include <memory>
#include <span>
#include <vector>

#include "apps/application.h"
#include "arguments.h"

namespace vitrify::api {

/// Ports as C sees them. They point into the originals.
class Ports {
 public:
  explicit Ports(std::span<const deploy::Port> ports) : dimensions_(ports.size()) {
    for (const deploy::Port& port : ports) {
      std::vector<const char*>& dimensions = dimensions_[ports_.size()];
      for (const std::string& text : port.dimensions) dimensions.push_back(text.c_str());
      ports_.push_back({.name = port.name.c_str(),
                        .dtype = api::to_c(port.type.dtype),
                        .rank = port.type.rank(),
                        .min_shape = port.min_shape.data(),
                        .opt_shape = port.opt_shape.data(),
                        .max_shape = port.max_shape.data(),
                        .dimensions = dimensions.data(),
                        .is_written = port.is_written});
    }
  }

  size_t size() const { return ports_.size(); }
  const vitrify_port* find(size_t position) const {
    return position < size() ? &ports_[position] : nullptr;
  }

 private:
  std::vector<std::vector<const char*>> dimensions_;
  std::vector<vitrify_port> ports_;
};

}  // namespace vitrify::api

/// One entry of one session.
struct vitrify_program {
  const vitrify::deploy::Signature& signature() const { return model->signature(entry); }
  vitrify::deploy::CallOptions call_options(const vitrify_options* options) const {
    const vitrify_options own = vitrify::api::read_options(options, threads);
    return {.entry = entry, .threads = own.threads, .stream = own.stream};
  }

  std::shared_ptr<const vitrify::apps::Application> application;
  std::shared_ptr<vitrify::deploy::Model> model;
  int threads;
  size_t entry = 0;
  vitrify::api::Ports inputs{signature().inputs()};
  vitrify::api::Ports outputs{signature().outputs()};
};

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "arguments.h"
#include "base/error.h"
#include "deploy/model.h"
#include "errors.h"
#include "vitrify/vitrify.h"

using namespace vitrify;
using api::guard;

namespace {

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

template <typename T>
T* non_null(T* pointer, const char* name) {
  require(pointer != nullptr, "the argument '{}' is NULL", name);
  return pointer;
}

}  // namespace

struct vitrify_program {
  vitrify_program(file::Archive archive, int thread_count)
      : model(std::move(archive), thread_count), threads(thread_count) {}

  deploy::Model model;
  const int threads;
  const Ports inputs{model.signature().inputs()};
  const Ports outputs{model.signature().outputs()};
};

const char* vitrify_version() { return VITRIFY_RELEASE; }

vitrify_error* vitrify_load(const char* path, const vitrify_options* options,
                            vitrify_program** program) {
  return guard([&] {
    *non_null(program, "program") = nullptr;
    const int threads = api::threads_of(options, 0);
    *program = new vitrify_program(deploy::open(non_null(path, "path")), threads);
  });
}

vitrify_error* vitrify_load_bytes(const void* data, size_t size, const vitrify_options* options,
                                  vitrify_program** program) {
  return guard([&] {
    *non_null(program, "program") = nullptr;
    const int threads = api::threads_of(options, 0);
    const char* text = size > 0 ? static_cast<const char*>(non_null(data, "data")) : "";
    *program = new vitrify_program(file::read_archive(file::Bytes::copy({text, size})), threads);
  });
}

void vitrify_program_free(vitrify_program* program) { delete program; }

size_t vitrify_input_count(const vitrify_program* program) {
  return program != nullptr ? program->inputs.size() : 0;
}

size_t vitrify_output_count(const vitrify_program* program) {
  return program != nullptr ? program->outputs.size() : 0;
}

const vitrify_port* vitrify_input(const vitrify_program* program, size_t position) {
  return program != nullptr ? program->inputs.find(position) : nullptr;
}

const vitrify_port* vitrify_output(const vitrify_program* program, size_t position) {
  return program != nullptr ? program->outputs.find(position) : nullptr;
}

vitrify_error* vitrify_output_shape(const vitrify_program* program, const vitrify_tensor* inputs,
                                    size_t input_count, size_t position, int64_t* shape) {
  return guard([&] {
    const deploy::Signature& signature = non_null(program, "program")->model.signature();
    require(position < signature.outputs().size(), "the program has no output {}, as it has {}",
            position, signature.outputs().size());
    const Integers sizes =
        signature.bind(api::views_of(inputs, input_count, "input", signature.inputs()));
    const Integers result = signature.output_shape(position, sizes);
    if (!result.empty()) std::ranges::copy(result, non_null(shape, "shape"));
  });
}

vitrify_error* vitrify_run(vitrify_program* program, const vitrify_tensor* inputs,
                           size_t input_count, const vitrify_tensor* outputs, size_t output_count,
                           const vitrify_options* options) {
  return guard([&] {
    const deploy::Signature& signature = non_null(program, "program")->model.signature();
    const std::vector<file::View> sources =
        api::views_of(inputs, input_count, "input", signature.inputs());
    const std::vector<file::View> targets =
        api::views_of(outputs, output_count, "output", signature.outputs());
    program->model.run(sources, targets, api::threads_of(options, program->threads));
  });
}

vitrify_error* vitrify_refit(vitrify_program* program, const char* const* names,
                             const vitrify_tensor* tensors, size_t count,
                             const vitrify_options* options) {
  return guard([&] {
    deploy::Model& model = non_null(program, "program")->model;
    deploy::NamedViews views;
    for (size_t i = 0; i < count; ++i) {
      const char* name = non_null(names, "names")[i];
      require(name != nullptr, "the name of weight {} is NULL", i);
      file::View view = api::view_of(non_null(tensors, "tensors")[i], "weight", name);
      require(views.emplace(name, std::move(view)).second, "the weight '{}' is given twice", name);
    }
    model.refit(views, api::threads_of(options, program->threads));
  });
}

vitrify_error* vitrify_reset_state(vitrify_program* program) {
  return guard([&] { non_null(program, "program")->model.reset_state(); });
}

#pragma once

#include <memory>
#include <vector>

#include "deploy/site.h"

namespace vitrify::deploy {

/// Gives kernels what they need of a call's tensors: on their device, row-major, aligned, and apart
/// from all others if written. A tensor that is not so goes through a copy.
class Staging {
 public:
  enum class Use : uint8_t { Read, Update, Write };

  Staging(const Site& site, runtime::Device& device) : site_(site), device_(device) {}

  /// `view` must outlive this.
  void add(const file::View& view, Use use) { tensors_.push_back({&view, use}); }

  /// The address that kernels should use for each tensor, in the order of adding.
  std::vector<void*> enter();
  /// Copies back what was written. It waits for the device if any tensor is the host's.
  void leave() const;

 private:
  struct Tensor {
    const file::View* view;
    Use use;
    bool is_on_card = false;
    std::shared_ptr<runtime::Memory> copy;
  };

  /// Between a tensor and its copy.
  void transfer(const Tensor& tensor, bool is_inward) const;

  const Site& site_;
  runtime::Device& device_;
  std::vector<Tensor> tensors_;
};

}  // namespace vitrify::deploy

#pragma once

#include <memory>
#include <vector>

#include "cpu/device/memory.h"
#include "file/array.h"

namespace vitrify::deploy {

/// Gives kernels what they need of a call's tensors: row-major, aligned, and apart from all others
/// if written. A tensor that is not so goes through a copy.
class Staging {
 public:
  enum class Use : uint8_t { Read, Update, Write };

  /// `view` must outlive this.
  void add(const file::View& view, Use use) { tensors_.push_back({&view, use}); }

  /// The address that kernels should use for each tensor, in the order of adding.
  std::vector<void*> enter();
  /// Copies back what was written.
  void leave() const;

 private:
  struct Tensor {
    const file::View* view;
    Use use;
    void* copy = nullptr;
  };

  std::vector<Tensor> tensors_;
  std::vector<std::unique_ptr<cpu::Block>> copies_;
};

}  // namespace vitrify::deploy

#pragma once

#include <string>
#include <vector>

#include "kernel/kernel.h"

namespace vitrify {

/// What reports need to know of a scheduled kernel.
struct Summary {
  std::string algorithm;
  std::string precision;
  Extent multiply_adds;  ///< Of its products, not counting those on padding.
  /// For each operand, the elements that its access stands for, or 0 for all of its buffer.
  std::vector<int64_t> operand_runs;
  bool fills_buffers = false;  ///< Whether each store stands for all of its buffer.
  Kernel kernel;
  /// Of the other kernels that run within its tasks.
  std::vector<Summary> stages;
};

/// All that follows from the form. A target corrects it for its own products.
Summary summarize(const Kernel& kernel);

}  // namespace vitrify

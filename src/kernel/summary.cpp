#include "kernel/summary.h"

namespace vitrify {
namespace {

std::string algorithm_of(const Kernel& kernel) {
  if (const auto* attention = kernel.as<form::Attention>()) {
    return attention->causal ? "causal flash attention" : "flash attention";
  }
  if (kernel.as<op::Target>()) return "tiled product";
  if (kernel.as<form::Sort>()) return "sort";
  if (!kernel.loops_with(Role::Serial).empty()) return "scatter";
  if (kernel.find<instruction::Reduce>() >= 0) return "reduction";
  if (kernel.find<instruction::Bind>() >= 0) return "gather";
  return kernel.find<instruction::Apply>() >= 0 ? "elementwise" : "copy";
}

/// That of a product's left side, or else the widest float that the body computes in.
DType precision_of(const Kernel& kernel) {
  if (!kernel.operands.empty()) return kernel.operands[0].dtype;
  const auto width = [](const Instruction& step) {
    return std::pair(is_float(step.dtype), size_in_bytes(step.dtype));
  };
  return std::ranges::max(kernel.body, {}, width).dtype;
}

Extent multiply_adds_of(const Kernel& kernel) {
  using enum Role;
  if (kernel.as<op::Target>()) return kernel.iterations({Parallel, Reduced, Row, Column, Depth});
  if (!kernel.as<form::Attention>()) return 0;
  return kernel.iterations({Parallel, Row, Key}) *
         (kernel.iterations({Depth}) + kernel.iterations({Column}));
}

}  // namespace

Summary summarize(const Kernel& kernel) {
  return {.algorithm = algorithm_of(kernel),
          .precision = std::string(name(precision_of(kernel))),
          .multiply_adds = multiply_adds_of(kernel),
          .operand_runs = std::vector<int64_t>(kernel.operands.size(), 1),
          .kernel = kernel};
}

}  // namespace vitrify

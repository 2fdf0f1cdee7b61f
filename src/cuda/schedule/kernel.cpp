#include "cuda/schedule/kernel.h"

#include "cuda/select/operations.h"
#include "fusion/product.h"
#include "kernel/print.h"

namespace vitrify::cuda {

using fusion::attributes_of;

Extent ScheduledKernel::trips(Role role) const {
  Extent total = 1;
  for (const Loop& each : loops_with(role)) total *= trips(each);
  return total;
}

const MatrixInstruction* ScheduledKernel::instruction() const {
  if (operands.empty()) return nullptr;
  const auto* matmul = attributes_of<Matmul>(as<op::Target>());
  const auto* convolution = attributes_of<Convolution>(as<op::Target>());
  return matrix_instruction(operands[0].dtype,
                            (matmul && matmul->tf32) || (convolution && convolution->tf32));
}

Extent ScheduledKernel::task_count() const {
  if (const auto* plain = std::get_if<LoopsSchedule>(&schedule)) {
    return ceil_div(trips(Role::Parallel), threads / plain->reducers);
  }
  const auto* tile = std::get_if<TileSchedule>(&schedule);
  if (tile == nullptr) return trips(Role::Parallel);
  return trips(Role::Parallel) * ceil_div(loop(Role::Row).extent, tile->rows) *
         ceil_div(loop(Role::Column).extent, tile->columns);
}

int access_width(const Access& access, const Loop& loop, int width) {
  if (width == 1) return 1;
  // No kernel has this many variables.
  constexpr int unused = 1 << 20;
  const Extent vector = Extent::variable(unused, floor_div(loop.extent, width));
  const Extent lane = Extent::variable(unused + 1, width);
  const Extent start = access.offset.substitute(loop.variable, vector * width + lane) - lane;
  if (start.depends_on(unused + 1)) return 1;
  int count = std::min(width, chunk_length(access.dtype));
  while (!divide_exactly(start, count)) count /= 2;
  return count;
}

Summary summarize(const ScheduledKernel& kernel) {
  Summary summary = vitrify::summarize(kernel);
  if (attributes_of<Convolution>(kernel.as<op::Target>())) summary.algorithm = "implicit GEMM";
  const MatrixInstruction* instruction = kernel.instruction();
  if (instruction && instruction->operand == DType::F32) summary.precision = instruction->type;
  return summary;
}

std::string to_string(const ScheduledKernel& kernel) {
  std::string text = "sort";
  if (const auto* plain = std::get_if<LoopsSchedule>(&kernel.schedule)) {
    text = "loops";
    if (plain->reducers > 1) {
      text += fmt::format(", {} reducers {}", plain->reducers,
                          plain->reducers_inside ? "inside" : "outside");
    }
  } else if (const auto* tile = std::get_if<TileSchedule>(&kernel.schedule)) {
    const MatrixInstruction* instruction = kernel.instruction();
    text = fmt::format("{} of {} x {} by {}", tile->keys > 0 ? "attention" : "tile", tile->rows,
                       tile->columns,
                       instruction ? fmt::format("mma of {}", instruction->type) : "multiply-adds");
    if (tile->keys > 0) text += fmt::format(", {} keys at a time", tile->keys);
  }
  text += fmt::format(", {} threads{}{}\n", kernel.threads, print_form(kernel),
                      kernel.halts ? ", unless a fault came first" : "");
  for (const Loop& loop : kernel.loops) {
    const bool is_wide = loop.variable == kernel.vector_variable && kernel.width > 1;
    text += fmt::format("  {}{}\n", to_string(loop),
                        is_wide ? fmt::format(", vectors of {}", kernel.width) : "");
  }
  return text + print_body(kernel);
}

}  // namespace vitrify::cuda

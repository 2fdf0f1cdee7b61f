#include "cuda/schedule/kernel.h"

#include "cuda/select/operations.h"
#include "fusion/product.h"
#include "kernel/print.h"

namespace vitrify::cuda {

using fusion::attributes_of;

bool TileSchedule::lends_registers() const {
  // With a ninth warp, each thread has only 168 registers.
  constexpr int most_sums_without = 80;
  return is_bulk && keys == 0 && teams * warp_rows > group_warps && sums() > most_sums_without;
}

int TileSchedule::threads() const {
  const int copying_warps = lends_registers() ? group_warps : is_bulk && keys == 0 ? 1 : 0;
  return teams * team_threads() + copying_warps * warp_size;
}

Extent ScheduledKernel::trips(Role role) const {
  Extent total = 1;
  for (const Loop& each : loops_with(role)) total *= trips(each);
  return total;
}

const MatrixInstruction* ScheduledKernel::instruction() const {
  return std::holds_alternative<TileSchedule>(schedule) ? tile().instruction : nullptr;
}

Matmul ScheduledKernel::multiplication() const {
  if (const auto* matmul = attributes_of<Matmul>(as<op::Target>())) return *matmul;
  const auto* convolution = attributes_of<Convolution>(as<op::Target>());
  return {.element = convolution ? convolution->element : std::nullopt};
}

int ScheduledKernel::block_columns() const {
  return tile().result_columns() / static_cast<int>(iterations({Role::Reduced}).constant_term());
}

Extent ScheduledKernel::tile_count() const {
  return trips(Role::Parallel) * ceil_div(loop(Role::Row).extent, tile().result_rows()) *
         ceil_div(loop(Role::Column).extent, block_columns());
}

Extent ScheduledKernel::task_count() const {
  if (const auto* plain = std::get_if<LoopsSchedule>(&schedule)) {
    return ceil_div(trips(Role::Parallel), threads / plain->reducers);
  }
  if (std::holds_alternative<SortSchedule>(schedule)) return trips(Role::Parallel);
  if (std::holds_alternative<LibrarySchedule>(schedule)) return min(trips(Role::Parallel), 1);
  return tile().most_blocks > 0 ? min(tile_count(), tile().most_blocks) : tile_count();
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
  if (const auto* library = attributes_of<LibraryProduct>(kernel.as<op::Target>())) {
    summary.algorithm = "PyTorch's " + library->function;
    summary.multiply_adds = library->multiply_adds;
    std::ranges::fill(summary.operand_runs, 0);
  } else if (const auto* convolution = attributes_of<Convolution>(kernel.as<op::Target>())) {
    summary.algorithm = convolution->upsamples ? "upsampling implicit GEMM" : "implicit GEMM";
  }
  if (const MatrixInstruction* instruction = kernel.instruction()) {
    const Matmul how = kernel.multiplication();
    summary.algorithm += fmt::format(" by {}", instruction->mnemonic());
    if (how.codes) summary.algorithm += fmt::format(", decoding {}", info(*how.codes).name);
    if (instruction->element == Element::TF32) summary.precision = "tf32";
    if (instruction->element == Element::E4M3) summary.precision = "fp8";
  }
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
    if (plain->holds_row) text += ", holding the row";
  } else if (const auto* tile = std::get_if<TileSchedule>(&kernel.schedule)) {
    const MatrixInstruction* instruction = tile->instruction;
    text = fmt::format(
        "{} of {} x {} by {}", tile->keys > 0 ? "attention" : "tile", tile->result_rows(),
        tile->result_columns(),
        instruction ? fmt::format("{} of {}", instruction->mnemonic(), name(instruction->element))
                    : "multiply-adds");
    text += tile->keys > 0 ? fmt::format(", {} keys at a time", tile->keys)
                           : fmt::format(", {} slices of {} chunks", tile->stages, tile->chunks);
    if (tile->is_bulk) text += ", in bulk";
    if (tile->resident > 1) text += fmt::format(", {} resident", tile->resident);
    if (tile->teams > 1) text += fmt::format(", {} teams", tile->teams);
    if (tile->overlaps_softmax) text += ", overlapped";
    if (tile->is_interleaved) text += ", interleaved";
    if (tile->has_steady_right) text += ", right side first";
  } else if (std::holds_alternative<LibrarySchedule>(kernel.schedule)) {
    text = "library";
  }
  if (const auto* own = kernel.as<op::Target>()) {
    text += fmt::format(" ({})", own->definition->print_attributes());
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

#include "cpu/schedule/kernel.h"

#include <array>
#include <tuple>

#include "base/checked.h"
#include "cpu/select/winograd.h"
#include "fusion/product.h"
#include "kernel/print.h"

namespace vitrify::cpu {
namespace {

using fusion::attributes_of;

constexpr Packing plain_panels;

std::string print(const ScheduledLoop& loop) {
  constexpr std::array<std::string_view, 7> roles{"tiles",    "panels", "source", "patch",
                                                  "position", "image",  "line"};
  std::string text = to_string(loop, roles);
  if (loop.chunk > 0) text += fmt::format(", chunks of {}", loop.chunk);
  if (loop.vectorized) text += ", vectorized";
  if (loop.transposed) text += ", transposed";
  if (loop.prefetched) text += ", prefetched";
  if (loop.unroll > 1) text += fmt::format(", unrolled by {}", loop.unroll);
  return text;
}

std::string print(const Footprint& lines) {
  return fmt::format("lines {} (new from {}) up to {}, in steps of {}", lines.first,
                     lines.first_new, lines.end, lines.step);
}

Summary summarize_stages(const ScheduledKernel& kernel) {
  Summary summary{.algorithm = "stages, line by line"};
  for (ScheduledKernel whole : kernel.stages) {
    const ScheduledLoop images{{kernel.loops[0].variable, kernel.loops[0].extent, Role::Parallel}};
    const ScheduledLoop lines{{kernel.loops[1].variable, whole.stage.lines, Role::Parallel}};
    whole.loops.insert(whole.loops.begin(), {images, lines});
    const Summary& own = summary.stages.emplace_back(summarize(whole));
    summary.multiply_adds += own.multiply_adds;
    if (summary.precision.empty() || own.multiply_adds != 0) summary.precision = own.precision;
  }
  return summary;
}

}  // namespace

int64_t LineBuffer::bytes(int64_t longest_streak) const {
  const int64_t more = has_halo ? (longest_streak - 1) * footprint.step : 0;
  return checked::round_up((footprint.end - footprint.first + more) * line_bytes, cache_line_bytes);
}

KernelTemplate ScheduledKernel::kernel_template() const {
  if (stores.empty() && !stages.empty()) return KernelTemplate::Stages;
  if (as<form::Loops>()) return KernelTemplate::Loops;
  if (as<form::Attention>()) return KernelTemplate::Attention;
  if (as<form::Sort>()) return KernelTemplate::Sort;
  if (attributes_of<PanelMatmul>(as<op::Target>())) return KernelTemplate::Product;
  return attributes_of<Winograd>(as<op::Target>()) ? KernelTemplate::Winograd
                                                   : KernelTemplate::WinogradInput;
}

const Packing& ScheduledKernel::packing() const {
  const auto* matmul = attributes_of<PanelMatmul>(as<op::Target>());
  return matmul ? matmul->packing : plain_panels;
}

Target ScheduledKernel::fitted(const Target& target) const {
  const auto* matmul = attributes_of<PanelMatmul>(as<op::Target>());
  const bool is_narrow = matmul != nullptr && matmul->narrow_vectors > 0;
  return is_narrow ? target.with_tile_vectors(matmul->narrow_vectors) : target;
}

int ScheduledKernel::winograd() const {
  if (const auto* whole = attributes_of<Winograd>(as<op::Target>())) return whole->form;
  const auto* input = attributes_of<WinogradInput>(as<op::Target>());
  return input ? input->form : -1;
}

bool ScheduledKernel::keeps_taps() const {
  const auto* whole = attributes_of<Winograd>(as<op::Target>());
  return whole != nullptr && whole->keeps_taps;
}

DType ScheduledKernel::tile_dtype() const {
  if (as<form::Attention>()) return body[find<instruction::Score>()].dtype;
  return packing().sum_dtype(operands[0].dtype);
}

Extent ScheduledKernel::task_count() const {
  Extent count = 1;
  for (const ScheduledLoop& each : loops) {
    if (each.is_distributed()) count *= ceil_div(each.extent, each.chunk);
  }
  return count;
}

std::vector<Access> ScheduledKernel::writes() const {
  std::vector<Access> all;
  for (const Store& store : stores) all.push_back(store.access);
  for (const ScheduledKernel& each : stages)
    std::ranges::copy(each.writes(), std::back_inserter(all));
  return all;
}

std::strong_ordering ScheduledKernel::operator<=>(const ScheduledKernel& other) const {
  const auto parts = [](const ScheduledKernel& kernel) {
    return std::tie(static_cast<const Nest&>(kernel), kernel.kept, kernel.tile, kernel.stages,
                    kernel.stage, kernel.line_buffers, kernel.longest_streak);
  };
  return parts(*this) <=> parts(other);
}

Kernel unscheduled(const ScheduledKernel& kernel) { return {kernel, kernel.plain_loops()}; }

Summary summarize(const ScheduledKernel& kernel) {
  if (kernel.kernel_template() == KernelTemplate::Stages) return summarize_stages(kernel);
  Summary summary = vitrify::summarize(unscheduled(kernel));
  for (const ScheduledKernel& consumer : kernel.stages)
    summary.stages.push_back(summarize(consumer));
  if (!kernel.as<op::Target>()) return summary;
  // The offsets of panels and of patches leave out what the template walks by itself.
  std::ranges::fill(summary.operand_runs, 0);
  if (kernel.kernel_template() == KernelTemplate::Product) {
    summary.operand_runs[0] = kernel.packing().step_depth();
    summary.multiply_adds *= kernel.packing().step_depth();
    std::string right = to_string(kernel.packing());
    if (right.empty()) right = name(kernel.operands[1].dtype);
    if (right != summary.precision) summary.precision += " by " + right;
  } else if (kernel.kernel_template() == KernelTemplate::Winograd) {
    summary.algorithm =
        fmt::format("Winograd F({0}x{0}, 3x3)", winograd_form(kernel.winograd()).patch);
    summary.multiply_adds =
        kernel.iterations({role::position, role::patch, Role::Column, Role::Depth});
  } else {
    summary.algorithm = "Winograd input transform";
    summary.multiply_adds = 0;
    summary.fills_buffers = true;
  }
  return summary;
}

std::string to_string(const ScheduledKernel& kernel) {
  constexpr std::array templates{"loops",    "tile", "attention", "winograd input",
                                 "winograd", "sort", "stages"};
  const auto number = [](int value) { return std::to_string(value); };
  const TileSchedule& tile = kernel.tile;
  std::string text = templates.at(static_cast<size_t>(kernel.kernel_template()));
  if (!tile.heights.empty()) text += " of " + join(tile.heights, " or ", number) + " rows";
  if (kernel.packing() != Packing()) text += ", " + to_string(kernel.packing());
  if (tile.last_vectors > 0) text += fmt::format(", last panel of {} vectors", tile.last_vectors);
  if (tile.panels_inside) text += ", panels inside";
  if (tile.fetches_ahead) text += ", fetched ahead";
  if (tile.finishes_in_registers) text += ", finished in registers";
  if (tile.decodes_panels) text += ", panels decoded once";
  if (kernel.winograd() >= 0) text += fmt::format(", form {}", kernel.winograd());
  if (kernel.keeps_taps()) text += ", from the taps";
  text += print_form(kernel);
  if (!kernel.kept.empty()) text += ", keeping %" + join(kernel.kept, " %", number);
  text += '\n';
  for (const ScheduledLoop& loop : kernel.loops) text += "  " + print(loop) + '\n';
  text += print_body(kernel);
  for (const LineBuffer& buffer : kernel.line_buffers) {
    text += fmt::format("  b{} is {} bytes of scratch memory, for {}\n", buffer.slot,
                        buffer.bytes(kernel.longest_streak), print(buffer.footprint));
  }
  for (const ScheduledKernel& each : kernel.stages) {
    const auto& [lines, footprint, consumed, run] = each.stage;
    const std::string share = consumed < 0 ? fmt::format("{} of {}", print(footprint), lines)
                                           : fmt::format("then on each {} of b{}", run,
                                                         kernel.stores[consumed].access.slot);
    text += indent(fmt::format("{}, {}", share, to_string(each)));
  }
  return text;
}

}  // namespace vitrify::cpu

#include "compiler/blueprint.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "kernels/generate.h"
#include "plan/winograd.h"

namespace vitrify {
namespace {

using plan::Kernel;
using plan::Role;
using plan::Skeleton;
namespace instruction = plan::instruction;

std::string algorithm_of(const Kernel& kernel) {
  switch (kernel.skeleton) {
    case Skeleton::Tile: return "tiled product";
    case Skeleton::Attention:
      return kernel.causal ? "blocked causal attention" : "blocked attention";
    case Skeleton::WinogradInput: return "Winograd input transform";
    case Skeleton::Winograd:
      return fmt::format("Winograd F({0}x{0}, 3x3)", plan::winograd_form(kernel.winograd).patch);
    case Skeleton::Sort: return "sort";
    case Skeleton::Loops: break;
  }
  if (!kernel.loops_with(Role::Serial).empty()) return "scatter";
  if (kernel.find<instruction::Reduce>() >= 0) return "reduction";
  if (kernel.find<instruction::Bind>() >= 0) return "gather";
  return kernel.find<instruction::Apply>() >= 0 ? "elementwise" : "copy";
}

/// A product's two sides, or else the widest float that the body computes in.
std::string precision_of(const Kernel& kernel) {
  if (kernel.skeleton == Skeleton::Tile) {
    const DType left = kernel.operands[0].dtype;
    const DType right = kernel.operands[1].dtype;
    const std::string packing = to_string(kernel.packing);
    if (!packing.empty()) return fmt::format("{} by {}", name(left), packing);
    if (left != right) return fmt::format("{} by {}", name(left), name(right));
  }
  if (!kernel.operands.empty()) return std::string(name(kernel.operands[0].dtype));
  const auto width = [](const plan::Instruction& step) {
    return std::pair(is_float(step.dtype), size_in_bytes(step.dtype));
  };
  return std::string(name(std::ranges::max(kernel.body, {}, width).dtype));
}

/// Counts the work of a step's kernel, or of one of its riders.
class Meter {
 public:
  Meter(const Graph& graph, const plan::Plan& plan, const plan::Step& step, const Kernel& kernel,
        std::span<const int64_t> sizes)
      : graph_(graph),
        plan_(plan),
        step_(step),
        kernel_(kernel),
        sizes_(sizes),
        dependences_(kernel_.dependences()) {}

  /// A product's epilogue is too small to count. An elementary function counts as one operation.
  int64_t flops() const {
    const int64_t in_products = kernel_.multiply_adds().evaluate(sizes_);
    if (kernel_.skeleton != Skeleton::Loops) return kernel_.causal ? in_products : 2 * in_products;
    int64_t total = 0;
    for (size_t i = 0; const plan::Instruction& step : kernel_.body) {
      const auto* apply = step.as<instruction::Apply>();
      if (apply && apply->function != ElementOp::Cast) total += trips(dependences_[i]);
      if (step.as<instruction::Reduce>()) total += trips(dependences_[step.operands[0]]);
      ++i;
    }
    return total;
  }

  /// An access touches an element on each trip of the loops that move it. Accesses may meet, as
  /// windows do, so no buffer counts for more than its size, read and written.
  void add_bytes(StepDescription& description) const {
    std::map<std::pair<int, bool>, int64_t> touched;
    const auto touch = [&](const plan::Access& access, bool writes, int64_t elements) {
      const int buffer = step_.buffers[access.slot];
      int64_t& bytes = touched[{buffer, writes}];
      bytes = std::min(bytes + elements * size_in_bytes(access.dtype), size_of(buffer));
    };
    const auto whole = [&](const plan::Access& access) {
      return size_of(step_.buffers[access.slot]);
    };
    for (size_t i = 0; const plan::Access& operand : kernel_.operands) {
      // The offsets of panels and of patches leave out what the skeleton walks by itself.
      const bool is_plain = kernel_.skeleton == Skeleton::Attention ||
                            (kernel_.skeleton == Skeleton::Tile && i++ == 0);
      touch(operand, false,
            is_plain ? trips(moving(operand)) * kernel_.packing.step_depth() : whole(operand));
    }
    for (size_t i = 0; i < kernel_.body.size(); ++i) {
      if (const auto* load = kernel_.body[i].as<instruction::Load>()) {
        touch(load->access, false, trips(dependences_[i]));
      }
    }
    for (const plan::Store& store : kernel_.stores) {
      std::set<int> variables = moving(store.access);
      for (const int bind : store.binds) {
        variables.insert(dependences_[bind].begin(), dependences_[bind].end());
      }
      touch(store.access, true,
            kernel_.skeleton == Skeleton::WinogradInput ? whole(store.access) : trips(variables));
    }
    for (const auto& [use, bytes] : touched) {
      const plan::Buffer& buffer = plan_.buffers[use.first];
      description.bytes += bytes;
      if (buffer.kind == plan::Buffer::Kind::Input && graph_.inputs()[buffer.position].is_weight) {
        description.weight_bytes += bytes;
      }
    }
  }

 private:
  int64_t trips(const std::set<int>& variables) const {
    int64_t count = 1;
    for (const plan::Loop& loop : kernel_.loops) {
      if (variables.contains(loop.variable)) count *= loop.extent.evaluate(sizes_);
    }
    return count;
  }

  std::set<int> moving(const plan::Access& access) const {
    std::set<int> variables;
    for (const plan::Loop& loop : kernel_.loops) {
      if (access.offset.depends_on(loop.variable)) variables.insert(loop.variable);
    }
    return variables;
  }

  int64_t size_of(int id) const {
    const plan::Buffer& buffer = plan_.buffers[id];
    if (buffer.kind == plan::Buffer::Kind::Arena) return buffer.bytes.evaluate(sizes_);
    const Value value = buffer.kind == plan::Buffer::Kind::Output
                            ? graph_.outputs()[buffer.position].value
                            : graph_.inputs()[buffer.position].value;
    return product(graph_.shape(value)).evaluate(sizes_) * size_in_bytes(graph_.dtype(value));
  }

  const Graph& graph_;
  const plan::Plan& plan_;
  const plan::Step& step_;
  const Kernel& kernel_;
  std::span<const int64_t> sizes_;
  std::vector<std::set<int>> dependences_;
};

StepDescription describe_step(const Graph& graph, const plan::Plan& plan, const plan::Step& step,
                              std::span<const int64_t> sizes) {
  const Meter meter(graph, plan, step, step.kernel, sizes);
  StepDescription description{.algorithm = algorithm_of(step.kernel),
                              .precision = precision_of(step.kernel),
                              .flops = meter.flops()};
  meter.add_bytes(description);
  for (const Kernel& rider : step.kernel.riders) {
    const Meter own(graph, plan, step, rider, sizes);
    description.flops += own.flops();
    own.add_bytes(description);
  }
  for (const Value value : step.work) unite(description.provenance, graph.provenance(value));
  if (!step.work.empty()) {
    description.lead = graph.provenance(step.work.front());
    description.result = join(graph.shape(step.work.front()), "x", [&](const Extent& size) {
      return std::to_string(size.evaluate(sizes));
    });
  }
  for (const auto& [value, reason] : plan.refusals) {
    if (std::ranges::count(step.values, value) > 0 &&
        std::ranges::count(description.refusals, reason) == 0) {
      description.refusals.emplace_back(reason);
    }
  }
  return description;
}

void describe_steps(const Graph& graph, const plan::Plan& plan, std::span<const int64_t> sizes,
                    std::vector<StepDescription>& all) {
  for (const plan::Step& step : plan.steps) {
    if (step.regions.empty()) all.push_back(describe_step(graph, plan, step, sizes));
    for (const plan::PlannedRegion& region : step.regions) {
      describe_steps(*region.graph, region.plan, sizes, all);
    }
  }
}

}  // namespace

Blueprint::Blueprint(Graph graph, plan::Plan plan, const Target& target)
    : graph_(std::move(graph)), plan_(std::move(plan)), target_(target) {}

std::vector<StepDescription> Blueprint::describe(std::span<const int64_t> sizes) const {
  require(sizes.size() == graph_.symbols().size(), "{} sizes were given for {} symbols",
          sizes.size(), graph_.symbols().size());
  std::vector<StepDescription> all;
  describe_steps(graph_, plan_, sizes, all);
  return all;
}

const Kernel& Blueprint::find(int kernel) const {
  std::vector<const Kernel*> all;
  plan::for_each_kernel(plan_, [&](const Kernel& each) { all.push_back(&each); });
  require(kernel >= 0 && kernel < std::ssize(all), "there is no kernel {}", kernel);
  return *all[kernel];
}

std::string Blueprint::ir(int kernel) const { return to_string(find(kernel)); }

std::string Blueprint::llvm_ir(int kernel) const {
  return kernels::generate(find(kernel), target_).module.llvm_ir();
}

std::string Blueprint::assembly(int kernel) const {
  return kernels::generate(find(kernel), target_).module.assembly();
}

}  // namespace vitrify

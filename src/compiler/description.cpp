#include "compiler/description.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"
#include "base/text.h"

namespace vitrify {
namespace {

/// Counts the work of one stage of a step.
class Meter {
 public:
  Meter(const Graph& graph, const std::vector<Buffer>& buffers, const fusion::Slots& step,
        const Kernel& kernel, std::span<const int64_t> sizes)
      : graph_(graph),
        buffers_(buffers),
        step_(step),
        kernel_(kernel),
        sizes_(sizes),
        dependences_(kernel_.dependences()) {}

  /// A product's epilogue is too small to count. An elementary function counts as one operation.
  int64_t flops(const Summary& summary) const {
    if (!kernel_.as<form::Loops>()) {
      const auto* attention = kernel_.as<form::Attention>();
      return summary.multiply_adds.evaluate(sizes_) * (attention && attention->causal ? 1 : 2);
    }
    int64_t total = 0;
    for (size_t i = 0; const Instruction& step : kernel_.body) {
      const auto* apply = step.as<instruction::Apply>();
      if (apply && apply->function != ElementOp::Cast) total += trips(dependences_[i]);
      if (step.as<instruction::Reduce>()) total += trips(dependences_[step.operands[0]]);
      ++i;
    }
    return total;
  }

  /// An access touches an element on each trip of the loops that move it. Accesses may meet, as
  /// windows do, so no buffer counts for more than its size, read and written.
  void add_bytes(const Summary& summary, StepDescription& description) const {
    std::map<std::pair<int, bool>, int64_t> touched;
    const auto touch = [&](const Access& access, bool writes, int64_t elements) {
      const int buffer = step_.buffers[access.slot];
      int64_t& bytes = touched[{buffer, writes}];
      bytes = std::min(bytes + elements * size_in_bytes(access.dtype), size_of(buffer));
    };
    const auto whole = [&](const Access& access) { return size_of(step_.buffers[access.slot]); };
    for (size_t i = 0; const Access& operand : kernel_.operands) {
      const int64_t run = summary.operand_runs[i++];
      touch(operand, false, run > 0 ? trips(moving(operand)) * run : whole(operand));
    }
    for (size_t i = 0; i < kernel_.body.size(); ++i) {
      if (const auto* load = kernel_.body[i].as<instruction::Load>()) {
        touch(load->access, false, trips(dependences_[i]));
      }
    }
    for (const Store& store : kernel_.stores) {
      std::set<int> variables = moving(store.access);
      for (const int bind : store.binds) {
        variables.insert(dependences_[bind].begin(), dependences_[bind].end());
      }
      touch(store.access, true, summary.fills_buffers ? whole(store.access) : trips(variables));
    }
    for (const auto& [use, bytes] : touched) {
      const Buffer& buffer = buffers_[use.first];
      description.bytes += bytes;
      if (buffer.kind == Buffer::Kind::Input && graph_.inputs()[buffer.position].is_weight) {
        description.weight_bytes += bytes;
      }
    }
  }

 private:
  int64_t trips(const std::set<int>& variables) const {
    int64_t count = 1;
    for (const Loop& loop : kernel_.loops) {
      if (variables.contains(loop.variable)) count *= loop.extent.evaluate(sizes_);
    }
    return count;
  }

  std::set<int> moving(const Access& access) const {
    std::set<int> variables;
    for (const Loop& loop : kernel_.loops) {
      if (access.offset.depends_on(loop.variable)) variables.insert(loop.variable);
    }
    return variables;
  }

  int64_t size_of(int id) const {
    const Buffer& buffer = buffers_[id];
    if (buffer.kind == Buffer::Kind::Arena) return buffer.bytes.evaluate(sizes_);
    const Value value = buffer.kind == Buffer::Kind::Output
                            ? graph_.outputs()[buffer.position].value
                            : graph_.inputs()[buffer.position].value;
    return product(graph_.shape(value)).evaluate(sizes_) * size_in_bytes(graph_.dtype(value));
  }

  const Graph& graph_;
  const std::vector<Buffer>& buffers_;
  const fusion::Slots& step_;
  const Kernel& kernel_;
  std::span<const int64_t> sizes_;
  std::vector<std::set<int>> dependences_;
};

}  // namespace

StepDescription describe_step(const Graph& graph, const std::vector<Buffer>& buffers,
                              const std::vector<fusion::Remark>& remarks, const fusion::Slots& step,
                              const Summary& summary, std::span<const int64_t> sizes) {
  StepDescription description{.algorithm = summary.algorithm, .precision = summary.precision};
  const auto measure = [&](const Summary& stage) {
    const Meter meter(graph, buffers, step, stage.kernel, sizes);
    description.flops += meter.flops(stage);
    meter.add_bytes(stage, description);
  };
  measure(summary);
  std::ranges::for_each(summary.stages, measure);
  for (const Value value : step.work) unite(description.provenance, graph.provenance(value));
  if (!step.work.empty()) {
    description.lead = graph.provenance(step.work.front());
    description.result = join(graph.shape(step.work.front()), "x", [&](const Extent& size) {
      return std::to_string(size.evaluate(sizes));
    });
  }
  for (const auto& [value, reason] : remarks) {
    if (std::ranges::count(step.values, value) > 0 &&
        std::ranges::count(description.remarks, reason) == 0) {
      description.remarks.emplace_back(reason);
    }
  }
  return description;
}

}  // namespace vitrify

#include "cpu/schedule/phases.h"

#include <algorithm>
#include <map>

namespace vitrify::cpu {
namespace {

/// What a step does to a buffer. Two steps may share one only if both read it or both fill it.
enum class Use : uint8_t {
  Read,
  Fill,  ///< It writes elements that no other step fills: its part of a concatenation, say.
  Update,
};

/// By buffer.
using Uses = std::map<int, Use>;

void add(Uses& uses, int buffer, Use use) {
  const auto [entry, is_new] = uses.emplace(buffer, use);
  if (entry->second != use) entry->second = Use::Update;
}

void add_reads(Uses& uses, const Step& step, const ScheduledKernel& kernel) {
  for (const Access& operand : kernel.operands) add(uses, step.buffers[operand.slot], Use::Read);
  for (const Instruction& each : kernel.body) {
    const auto* load = each.as<instruction::Load>();
    if (load != nullptr) add(uses, step.buffers[load->access.slot], Use::Read);
  }
  for (const ScheduledKernel& stage : kernel.stages) add_reads(uses, step, stage);
}

}  // namespace

void join_phases(Plan& plan, const Graph& graph) {
  Uses phase;
  for (Step& step : plan.steps) {
    if (!step.is_kernel()) {
      phase.clear();
      continue;
    }
    const bool scatters = std::ranges::any_of(
        step.values, [&](Value value) { return graph[value].is<op::Scatter>(); });
    Uses own;
    add_reads(own, step, step.kernel());
    // An input is written only once it is known that no earlier step has found a fault.
    bool writes_input = false;
    for (const Access& write : step.kernel().writes()) {
      const int buffer = step.buffers[write.slot];
      const bool is_input = plan.buffers[buffer].kind == Buffer::Kind::Updated;
      add(own, buffer, scatters || is_input ? Use::Update : Use::Fill);
      writes_input = writes_input || is_input;
    }
    const auto conflicts = [&](const auto& entry) {
      const auto other = phase.find(entry.first);
      return other != phase.end() && (other->second != entry.second || entry.second == Use::Update);
    };
    step.joins_previous = !phase.empty() && !writes_input && std::ranges::none_of(own, conflicts);
    if (!step.joins_previous) phase.clear();
    // Two inputs may be one tensor, so nothing runs beside a write to one.
    if (!writes_input) phase.merge(own);
  }
}

}  // namespace vitrify::cpu

// A thread's vector is a number of copies of the body, in scalars. Only its accesses are wide.

#include <ranges>

#include "cuda/emit/templates.h"

namespace vitrify::cuda {

using codegen::Value;
using codegen::Values;

namespace {

int width_of(const BodyEmitter& emitter, const Access& access, const std::vector<int>& binds) {
  const ScheduledKernel& kernel = emitter.kernel();
  const auto moves = [&](int bind) { return emitter.depends_on(bind, kernel.vector_variable); };
  if (kernel.width == 1 || std::ranges::any_of(binds, moves)) return 1;
  return access_width(access, kernel.vector_loop(), kernel.width);
}

void load_behind(BodyEmitter& emitter, int position, std::set<int>& seen) {
  const ScheduledKernel& kernel = emitter.kernel();
  if (!seen.insert(position).second || emitter.has_value(position, {})) return;
  const Instruction& step = kernel.body[position];
  for (const int operand : step.operands) load_behind(emitter, operand, seen);
  const auto* load = step.as<instruction::Load>();
  const int count = load ? width_of(emitter, load->access, step.operands) : 1;
  for (int64_t lane = 0; count > 1 && lane < kernel.width;) {
    const codegen::Pointer from =
        emitter.address(load->access, step.operands, {{kernel.vector_variable, lane}});
    for (const Value& element : emitter.builder().load_vector(from, count)) {
      emitter.provide(position, element, {{kernel.vector_variable, lane++}});
    }
  }
}

}  // namespace

BodyEmitter at_trip(BodyEmitter emitter, Role role, Value trip) {
  const ScheduledKernel& kernel = emitter.kernel();
  const std::vector<Loop> loops = kernel.loops_with(role);
  for (const Loop& loop : std::views::reverse(loops)) {
    Value own = trip;
    if (&loop != &loops.front()) {
      // No trip is taken if a loop is empty, but the division might be moved to where one is.
      const Value count = emitter.index(max(kernel.trips(loop), 1));
      trip = unsigned_div(own, count);
      own = own - trip * count;
    }
    emitter = emitter.with(loop.variable,
                           loop.variable == kernel.vector_variable ? own * kernel.width : own);
  }
  return emitter;
}

void load_vectors(BodyEmitter& emitter, const std::vector<int>& roots) {
  std::set<int> seen;
  for (const int root : roots) load_behind(emitter, root, seen);
}

void load_ahead(BodyEmitter& emitter, const std::function<bool(int)>& is_wanted) {
  const ScheduledKernel& kernel = emitter.kernel();
  for (int position = 0; position < std::ssize(kernel.body); ++position) {
    const Instruction& step = kernel.body[position];
    if (!step.as<instruction::Load>() || !step.operands.empty() ||
        (is_wanted && !is_wanted(position)))
      continue;
    load_vectors(emitter, {position});
    for (int lane = 0; lane < kernel.width; ++lane)
      emitter.value(position, {{kernel.vector_variable, lane}});
  }
}

void store_vectors(BodyEmitter& emitter, const std::vector<Store>& stores) {
  const ScheduledKernel& kernel = emitter.kernel();
  const int variable = kernel.vector_variable;
  std::vector<int> roots;
  for (const Store& store : stores) roots.push_back(store.value);
  load_vectors(emitter, roots);
  for (const Store& store : stores) {
    const int lanes = store.access.offset.depends_on(variable) ? kernel.width : 1;
    const int count = width_of(emitter, store.access, store.binds);
    for (int first = 0; first < lanes; first += count) {
      Values elements;
      for (int lane = first; lane < first + count; ++lane)
        elements.push_back(emitter.value(store.value, {{variable, lane}}));
      emitter.builder().store_vector(
          emitter.address(store.access, store.binds, {{variable, first}}), elements);
    }
  }
}

}  // namespace vitrify::cuda

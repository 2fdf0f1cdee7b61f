#include <algorithm>

#include "fusion/body.h"
#include "fusion/fuser.h"
#include "fusion/layout.h"
#include "graph/build.h"
#include "graph/regions.h"
#include "graph/views.h"

namespace vitrify::fusion {
namespace {

Placement part_of(const Placement& whole, const Shape& shape, const Shape& corner) {
  Shape index = generic_index(shape);
  for (size_t axis = 0; axis < index.size(); ++axis) index[axis] += corner[axis];
  return {whole.buffer, at_index(whole.offset, index)};
}

}  // namespace

void Fuser::find_destinations() {
  for (int position = 0; position < std::ssize(graph_.outputs()); ++position) {
    const Output& output = graph_.outputs()[position];
    if (output.overwrites) {
      const Value input = graph_.inputs()[*output.overwrites].value;
      const Placement to = *result_.assignments[input].placement;
      result_.buffers[to.buffer].kind = Buffer::Kind::Updated;
      outputs_[output.value].push_back(to);
      Values chain{under_rearrangements(output.value)};
      while (graph_[chain.back()].is<op::Scatter>()) {
        chain.push_back(under_rearrangements(graph_[chain.back()].operands[0]));
      }
      if (chain.back() != input) continue;
      for (const Value link : chain) updated_inputs_[link] = to.buffer;
      continue;
    }
    const Placement to{add_buffer({Buffer::Kind::Output, position, 0}),
                       offset_by(output.value, output.strides)};
    outputs_[output.value].push_back(to);
    // What a scatter alone reads can start out where the scatter must end.
    for (Value value = output.value; !destinations_[value];) {
      destinations_[value] = to;
      const Values& operands = graph_[value].operands;
      if (!graph_[value].is<op::Scatter>() || uses_[operands[0]].count() > 1 ||
          std::ranges::count(operands, operands[0]) > 1) {
        break;
      }
      value = operands[0];
    }
  }
}

void Fuser::visit_materialize(Value value) {
  const Value operand = graph_[value].operands[0];
  const Axes order = build::all_axes(graph_.rank(value));
  const Extent dense = dense_offset(graph_.shape(value), order);
  const std::optional<Placement> own = locate(graph_, result_, operand);
  if (own && !(own->offset - dense).has_variables()) return;
  const bool is_output = destinations_[value] && destinations_[value]->offset == dense;
  const Placement to = is_output ? *destinations_[value] : allocate(value, order);
  place(value, to, {write(operand, to)});
}

/// Each operand is written straight into its part, by its own kernel if possible.
void Fuser::visit_concat(Value value, const op::Concat& concat) {
  const Values& parts = graph_[value].operands;
  const Value largest = std::ranges::max(
      parts, {}, [&](Value part) { return graph_.estimate(graph_.shape(part)[concat.axis]); });
  const Placement whole = assembly_site(value, largest);
  std::set<int> writers;
  Shape corner(graph_.rank(value), 0);
  for (const Value part : parts) {
    writers.insert(write(part, part_of(whole, graph_.shape(part), corner)));
    corner[concat.axis] += graph_.shape(part)[concat.axis];
  }
  place(value, whole, writers);
}

/// The operand is written straight into the interior, and the border is filled slab by slab.
void Fuser::visit_pad(Value value, const op::Pad& pad) {
  const Value interior = graph_[value].operands[0];
  const Placement whole = assembly_site(value, interior);
  const Shape inner = graph_.shape(interior);
  std::set<int> writers{write(interior, part_of(whole, inner, pad.before))};

  Shape slab = graph_.shape(value);
  Shape corner(slab.size(), 0);
  const Axes order = order_of(graph_, slab, whole.offset);
  for (const int axis : order) {
    int group = no_group;
    for (const bool is_after : {false, true}) {
      slab[axis] = is_after ? pad.after[axis] : pad.before[axis];
      corner[axis] = is_after ? pad.before[axis] + inner[axis] : 0;
      if (slab[axis] == 0) continue;
      if (group == no_group || result_.groups[group].domain != slab) {
        writers.insert(group = start({.domain = slab, .order = order}));
      }
      result_.groups[group].writes.push_back(
          {pad.fill, generic_index(slab), part_of(whole, slab, corner)});
    }
    slab[axis] = inner[axis];
    corner[axis] = pad.before[axis];
  }
  place(value, whole, writers);
}

/// Updates its operand's own memory where nothing needs the old elements, and otherwise a copy.
void Fuser::visit_scatter(Value value) {
  const Node& node = graph_[value];
  const Value old = node.operands[0];
  const Value owner = under_rearrangements(old);
  const std::optional<Placement> site = locate(graph_, result_, old);
  const auto is_free = [&] {
    if (!result_.assignments[owner].placement || graph_[owner].is<op::Broadcast>()) return false;
    if (updated_inputs_[value] == site->buffer) return true;
    if (destinations_[value]) return destinations_[value]->buffer == site->buffer;
    return result_.buffers[site->buffer].kind == Buffer::Kind::Arena;
  };
  Group scatter{.domain = graph_.shape(node.operands[1]), .anchor = value};
  if (!is_free() || !is_last_reader(value, owner, 2)) {
    scatter.operands = {assembly_site(value, old)};
    write(old, scatter.operands[0]);
  } else if (is_last_reader(value, owner, 1)) {
    scatter.operands = {*site};
  } else {
    // Updates that come from the old elements are set aside before any is replaced.
    scatter.operands = {*site, allocate(node.operands[1], inherited(node.operands[1]))};
    write(node.operands[1], scatter.operands[1]);
  }
  const Placement result = scatter.operands[0];
  place(value, result, {start_after_all(std::move(scatter))});
}

/// Regions get their operands in row-major order, and a loop gets its own copy of what it carries.
void Fuser::visit_control(Value value) {
  const Node& node = graph_[value];
  const Graph& region = *regions_of(node).front();
  const size_t carried = node.is<op::Loop>() ? region.outputs().size() : 0;
  Group control{.anchor = value};
  for (const Value operand : node.operands) {
    const Extent dense = dense_offset(graph_.shape(operand), build::all_axes(graph_.rank(operand)));
    std::optional<Placement> placement = locate(graph_, result_, operand);
    const auto can_be_read_in_place = [&] {
      const int64_t origin =
          placement->offset.constant_term() * size_in_bytes(graph_.dtype(operand));
      return (placement->offset - dense).is_constant() && origin % policy_.region_alignment == 0;
    };
    if (control.operands.size() < carried || !placement || !can_be_read_in_place()) {
      placement = allocate_row_major(graph_[operand].type);
      write(operand, *placement);
    }
    control.operands.push_back(*placement);
  }
  for (size_t i = carried; i < region.outputs().size(); ++i) {
    control.operands.push_back(allocate_row_major(region[region.outputs()[i].value].type));
  }
  const std::vector<Placement> placements = control.operands;
  const size_t first_result = carried > 0 ? 0 : node.operands.size();
  const int group = start_after_all(std::move(control));
  place(value, placements.front(), {group});
  for (const Value item : uses_[value].nodes) {
    place(item, placements[first_result + graph_[item].as<op::Item>()->position], {group});
  }
}

void Fuser::write_outputs(Value value) {
  for (const Placement& output : outputs_[value]) {
    if (locate(graph_, result_, value) == output) continue;
    if (result_.buffers[output.buffer].kind == Buffer::Kind::Output) {
      write(value, output);
      continue;
    }
    const Shape shape = graph_.shape(value);
    const Placement waiting = allocate(value, order_of(graph_, shape, output.offset));
    write(value, waiting);
    overwrites_.push_back(
        {shape, {Stored{waiting, graph_.dtype(value)}, generic_index(shape), output}});
  }
}

void Fuser::overwrite_inputs() {
  std::map<Shape, int> groups;
  for (const auto& [shape, copy] : overwrites_) {
    if (!groups.contains(shape)) {
      groups[shape] = start({.domain = shape, .order = order_of(graph_, shape, copy.to.offset)});
    }
    result_.groups[groups[shape]].writes.push_back(copy);
  }
}

/// Memory for a value that is put together from parts, laid out like `model` unless a user cares.
Placement Fuser::assembly_site(Value value, Value model) {
  if (destinations_[value]) return *destinations_[value];
  const bool wanted_dense = std::ranges::any_of(
      uses_[value].nodes, [&](Value user) { return graph_[user].is<op::Materialize>(); });
  return allocate(value, wanted_dense ? build::all_axes(graph_.rank(value)) : inherited(model));
}

Value Fuser::under_rearrangements(Value value) const {
  while (is_rearrangement(graph_[value])) value = graph_[value].operands[0];
  return value;
}

/// Whether all else that reads the memory behind `value` has been given to a group already, and
/// the scatter's operands from `first_operand` on do not read it.
bool Fuser::is_last_reader(Value scatter, Value value, size_t first_operand) const {
  return std::ranges::all_of(uses_[value].nodes, [&](Value user) {
    if (user == scatter)
      return std::ranges::count(std::span(graph_[user].operands).subspan(first_operand), value) ==
             0;
    return user < scatter &&
           (result_.assignments[user].placement || is_last_reader(scatter, user, first_operand));
  });
}

}  // namespace vitrify::fusion

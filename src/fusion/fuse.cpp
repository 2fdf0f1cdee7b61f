#include "fusion/fuse.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "fusion/body.h"
#include "fusion/fuser.h"
#include "fusion/layout.h"
#include "fusion/product.h"
#include "graph/build.h"
#include "graph/views.h"

namespace vitrify::fusion {
namespace {

/// A load and two simple operations: no dearer to redo than to store and load.
constexpr int cheap_cost = load_cost + 2;
/// A bound on a kernel's size, which keeps the compile time linear in the graph.
constexpr int most_inlined_cost = 400;
/// A map is not tied to a reduction with fewer results than this, unless it is small anyway: it
/// would lose its threads.
constexpr int64_t least_rows = 8;
constexpr int64_t small_domain = 1 << 15;

/// A broadcast that repeats its operand this often makes a copy of that operand negligible.
constexpr int64_t wide_broadcast = 16;

bool can_reduce(const Graph& graph, const PerValue<Uses>& uses, const Group& producer,
                const op::Reduce& reduce) {
  if (producer.kind != Group::Kind::Product || !producer.reduced.empty()) return false;
  const auto is_shared = [&](Value member) { return uses[member].count() > 1; };
  const Value product = producer.members.front();
  const Product* own = as_product(graph[product]);
  return own != nullptr && own->can_reduce(reduce, graph.rank(product),
                                           std::ranges::any_of(producer.members, is_shared));
}

size_t count_matrices(const Node& node) {
  if (const Product* own = as_product(node)) return std::min(own->matrices(), node.operands.size());
  return node.is<op::Attention>() ? 3 : 0;
}

}  // namespace

Fuser::Fuser(const Graph& graph, const Policy& policy)
    : graph_(graph),
      policy_(policy),
      uses_(find_uses(graph)),
      demands_(graph),
      sources_(graph),
      costs_(graph),
      outputs_(graph),
      destinations_(graph),
      updated_inputs_(graph),
      result_{{}, PerValue<Assignment>(graph), {}, {}} {}

Groups Fuser::run() {
  find_demands();
  for (int position = 0; const Input& input : graph_.inputs()) {
    const int buffer = add_buffer({Buffer::Kind::Input, position++, 0});
    place(input.value, {buffer, offset_by(input.value, input.strides)}, {});
  }
  find_destinations();
  for (const Value value : graph_.values()) {
    visit(value);
    write_outputs(value);
  }
  overwrite_inputs();
  return std::move(result_);
}

void Fuser::find_demands() {
  const Values values = graph_.values();
  for (const Value value : std::views::reverse(values)) {
    const Node& node = graph_[value];
    demands_[value].repeated |= uses_[value].count() > 1;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      Demand& demand = demands_[node.operands[i]];
      if (is_view(node)) {
        demand.repeated |= demands_[value].repeated || repeats_elements(node);
        demand.in_memory |= demands_[value].in_memory;
      }
      // Such a cast is redone by each reader, so what it widens is read as often.
      if (policy_.stores_narrow && is_widening_cast(graph_, node))
        demand.repeated |= demands_[value].repeated;
      demand.repeated |= node.is<op::Gather>() && i == 0;
      demand.in_memory |= i < count_matrices(node);
    }
  }
}

void Fuser::visit(Value value) {
  const Node& node = graph_[value];
  if (result_.assignments[value].placement) return;
  for (const Value operand : node.operands) {
    sources_[value].insert(sources_[operand].begin(), sources_[operand].end());
    costs_[value] += costs_[operand];
  }
  if (node.is<op::Map, op::Gather>()) {
    visit_elementwise(value);
  } else if (const auto* reduce = node.as<op::Reduce>()) {
    visit_reduce(value, *reduce);
  } else if (node.is<op::Target, op::Attention>()) {
    visit_product(value);
  } else if (node.is<op::Sort, op::ReduceRanges>()) {
    const auto kind = node.is<op::Sort>() ? Group::Kind::Sort : Group::Kind::Ranges;
    const int group = start({kind, node.type.shape, build::all_axes(node.type.rank())}, value);
    fuse_into(group, value, align_domain(result_.groups[group]));
  } else if (node.is<op::Scatter>()) {
    visit_scatter(value);
  } else if (node.is<op::Branch, op::Loop>()) {
    visit_control(value);
  } else if (node.is<op::Materialize>()) {
    visit_materialize(value);
  } else if (const auto* concat = node.as<op::Concat>()) {
    visit_concat(value, *concat);
  } else if (const auto* pad = node.as<op::Pad>()) {
    visit_pad(value, *pad);
  } else if (node.is<op::Broadcast>() && is_awkward_to_broadcast(value)) {
    copy_for_broadcast(value);
  } else {
    expect(is_view(node) || node.is<op::Constant, op::Size, op::Iota>(),
           "algorithms are chosen before fusion");
  }
}

/// Whether a small operand's indices hold a division, such as from a channel to its group.
/// Inlined, that would split the loops of a far larger tensor into ones too short for vectors.
bool Fuser::is_awkward_to_broadcast(Value broadcast) const {
  const Value operand = graph_[broadcast].operands[0];
  const Shape shape = graph_.shape(operand);
  if (graph_.estimate(product(graph_.shape(broadcast))) <
      wide_broadcast * graph_.estimate(product(shape))) {
    return false;
  }
  BodyBuilder body(graph_, result_, no_group, graph_.rank(operand));
  body.compute(operand, generic_index(shape));
  bool divides = false;
  std::as_const(body.kernel()).for_each_index([&](const Extent& index) {
    index.for_each_atom([&](const Atom& atom) {
      divides = divides || (atom.kind == Atom::Kind::FloorDiv && atom.has_variables);
    });
  });
  return divides;
}

/// The copy stands for the whole broadcast: its offset ignores the repeated axes. It shares the
/// kernel before it if that is a map of its shape, as a group norm's means do with its scales.
void Fuser::copy_for_broadcast(Value broadcast) {
  const Value operand = graph_[broadcast].operands[0];
  const Shape shape = graph_.shape(operand);
  const Placement copy = allocate(operand, build::all_axes(graph_.rank(operand)));
  const int last = static_cast<int>(result_.groups.size()) - 1;
  const auto can_share = [&](const Group& group) {
    return group.kind == Group::Kind::Loops && !group.anchor && group.reduced.empty() &&
           group.domain == shape && group.rank + 1 == next_rank_;
  };
  if (!policy_.fuses || last < 0 || sources_[operand].contains(last) ||
      !can_share(result_.groups[last])) {
    return place(broadcast, copy, {write(operand, copy)});
  }
  for (const int source : sources_[operand]) is_read_[source] = true;
  result_.groups[last].writes.push_back({operand, generic_index(shape), copy});
  place(broadcast, copy, {last});
}

/// Whether this is a simple function of one value in memory, such as its square, that only a
/// reduction reads. A producer that cannot take in the reduction would have to store both.
bool Fuser::belongs_to_reduction(Value value) const {
  const Node& node = graph_[value];
  const Uses& uses = uses_[value];
  const bool widens = policy_.stores_narrow && is_widening_cast(graph_, graph_[node.operands[0]]);
  const int read_cost = load_cost + (widens ? info(ElementOp::Cast).cost : 0);
  return node.is<op::Map>() && node.operands.front() == node.operands.back() &&
         node.operands.size() <= 2 && costs_[value] <= 2 * read_cost + 1 && uses.outputs == 0 &&
         uses.nodes.size() == 1 && graph_[uses.nodes[0]].is<op::Reduce>();
}

void Fuser::visit_elementwise(Value value) {
  const Node& node = graph_[value];
  costs_[value] += node.is<op::Map>() ? info(node.as<op::Map>()->function).cost : cheap_cost;
  if (policy_.fuses && belongs_to_reduction(value)) return;
  if (policy_.fuses && is_widening_cast(graph_, node)) {
    // Bytes that others read are in memory anyway.
    const Value narrow = node.operands[0];
    const bool is_shared = size_in_bytes(graph_.dtype(narrow)) == 1 && uses_[narrow].count() > 1 &&
                           result_.assignments[narrow].placement;
    if (policy_.stores_narrow || (is_shared && !demands_[value].in_memory)) return;
  }
  const Search search = find_producer(value);
  if (search.group != no_group) return fuse_into(search.group, value, search.alignment);

  const Demand& demand = demands_[value];
  const bool is_one_element = product(node.type.shape) == 1 && sources_[value].empty();
  // What is stored narrow is widened and rounded around its operations.
  const int casts = policy_.stores_narrow ? 2 * info(ElementOp::Cast).cost : 0;
  const int limit = demand.repeated && !is_one_element ? cheap_cost + casts : most_inlined_cost;
  if (policy_.fuses && !demand.in_memory && costs_[value] <= limit) return;
  note(value, search);
  const int group = start({.domain = node.type.shape, .order = inherited(value)}, value);
  fuse_into(group, value, align_domain(result_.groups[group]));
}

void Fuser::visit_reduce(Value value, const op::Reduce& reduce) {
  const Value operand = graph_[value].operands[0];
  const Shape domain = graph_.shape(operand);
  const bool starves = graph_.estimate(product(graph_.shape(value))) < least_rows &&
                       graph_.estimate(product(domain)) > small_domain;
  Search search =
      find_producer(operand, [&](const Group& producer, const Alignment& at) -> const char* {
        if (producer.kind != Group::Kind::Loops && !can_reduce(graph_, uses_, producer, reduce)) {
          return "an epilogue cannot reduce";
        }
        if (producer.domain != domain || at.index != generic_index(domain) ||
            (!producer.reduced.empty() && producer.reduced != reduce.axes)) {
          return "the producer's loops run over other rows";
        }
        return producer.kind == Group::Kind::Loops && producer.reduced.empty() && starves
                   ? "too few rows to share among threads"
                   : nullptr;
      });
  if (search.group == no_group) {
    note(value, search);
    search.group = start({.domain = domain, .order = inherited(operand)}, operand);
  }
  result_.groups[search.group].reduced = reduce.axes;
  fuse_into(search.group, value, align_reduced(result_.groups[search.group]));
}

void Fuser::visit_product(Value value) {
  const Node& node = graph_[value];
  const Product* own = as_product(node);
  Group product{Group::Kind::Product, node.type.shape, build::all_axes(node.type.rank())};
  for (size_t i = 0; i < count_matrices(node); ++i) {
    const Value operand = node.operands[i];
    const Type& type = graph_[operand].type;
    std::optional<Placement> placement = locate(graph_, result_, operand);
    const auto is_readable = [&] {
      if (own == nullptr) return has_independent_rows(type, placement->offset);
      const Buffer& buffer = result_.buffers[placement->buffer];
      const bool is_stable =
          buffer.kind == Buffer::Kind::Arena ||
          (buffer.kind == Buffer::Kind::Input && graph_.inputs()[buffer.position].is_weight);
      return (is_stable || !own->is_foreign()) && own->can_read(i, type, placement->offset);
    };
    if (!placement || !is_readable()) {
      placement = allocate_row_major(type);
      sources_[value].insert(write(operand, *placement));
    }
    product.operands.push_back(*placement);
  }
  if (own == nullptr || own->follows_left_side()) {
    // Batch axes lie outside or inside the rows as they do on the left. Columns are innermost.
    const int last = node.type.rank() - 1;
    product.order = order_of(graph_, graph_.shape(node.operands[0]), product.operands[0].offset);
    std::erase(product.order, last);
    product.order.push_back(last);
  }
  const int group = start(std::move(product), value);
  fuse_into(group, value, align_domain(result_.groups[group]));
}

Groups fuse(const Graph& graph, const Policy& policy) { return Fuser(graph, policy).run(); }

}  // namespace vitrify::fusion

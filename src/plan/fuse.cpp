#include "plan/fuse.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "graph/analysis.h"
#include "graph/build.h"
#include "graph/views.h"
#include "plan/body.h"
#include "plan/hosting.h"
#include "plan/layout.h"

namespace vitrify::plan {
namespace {

/// In the units of the elementwise table.
constexpr int load_cost = 3;
/// A load and two simple operations: no dearer to redo than to store and load.
constexpr int cheap_cost = load_cost + 2;
/// Bounds on a kernel's size, which keep the compile time linear in the graph.
constexpr int most_inlined_cost = 400;
constexpr size_t most_members = 64;
/// A map is not tied to a reduction with fewer results than this, unless it is small anyway: it
/// would lose its threads.
constexpr int64_t least_rows = 8;
constexpr int64_t small_domain = 1 << 15;

/// A broadcast that repeats its operand this often makes a copy of that operand negligible.
constexpr int64_t wide_broadcast = 16;

/// How a value is read.
struct Demand {
  bool repeated = false;   ///< Some of its elements are read more than once.
  bool in_memory = false;  ///< A product reads it, through views at most.
};

PerValue<Demand> find_demands(const Graph& graph, const PerValue<Uses>& uses) {
  PerValue<Demand> demands(graph);
  const Values values = graph.values();
  for (const Value value : std::views::reverse(values)) {
    const Node& node = graph[value];
    demands[value].repeated |= uses[value].count() > 1;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      Demand& demand = demands[node.operands[i]];
      if (is_view(node)) {
        demand.repeated |= demands[value].repeated || repeats_elements(node);
        demand.in_memory |= demands[value].in_memory;
      }
      demand.repeated |= node.is<op::Gather>() && i == 0;
      demand.in_memory |= node.is<op::PanelMatmul, op::Attention>() && i < 3;
    }
  }
  return demands;
}

class Fuser {
 public:
  Fuser(const Graph& graph, bool fusion)
      : graph_(graph),
        fusion_(fusion),
        uses_(find_uses(graph)),
        demands_(find_demands(graph, uses_)),
        sources_(graph),
        costs_(graph),
        destinations_(graph),
        result_{{}, PerValue<Fate>(graph), {}, {}} {}

  Groups run() {
    PerValue<std::vector<Placement>> outputs(graph_);
    for (int position = 0; const Output& output : graph_.outputs()) {
      const int buffer = add_buffer({Buffer::Kind::Output, position++, 0});
      outputs[output.value].push_back({buffer, offset_by(output.value, output.strides)});
      destinations_[output.value] = outputs[output.value].front();
    }
    for (const Value value : graph_.values()) {
      visit(value);
      for (const Placement& output : outputs[value]) {
        const std::optional<Placement>& own = result_.fates[value].placement;
        if (!own || own->buffer != output.buffer) write(value, output);
      }
    }
    return std::move(result_);
  }

 private:
  void visit(Value value) {
    const Node& node = graph_[value];
    for (const Value operand : node.operands) {
      sources_[value].insert(sources_[operand].begin(), sources_[operand].end());
      costs_[value] += costs_[operand];
    }
    if (const auto* source = node.as<op::Input>()) {
      const int buffer = add_buffer({Buffer::Kind::Input, source->position, 0});
      place(value, {buffer, offset_by(value, graph_.inputs()[source->position].strides)}, {});
    } else if (node.is<op::Map, op::Gather>()) {
      visit_elementwise(value);
    } else if (const auto* reduce = node.as<op::Reduce>()) {
      visit_reduce(value, *reduce);
    } else if (node.is<op::PanelMatmul, op::Attention>()) {
      visit_product(value);
    } else if (node.is<op::WinogradInput, op::Winograd>()) {
      visit_winograd(value);
    } else if (node.is<op::Dense>()) {
      visit_dense(value);
    } else if (const auto* concat = node.as<op::Concat>()) {
      visit_concat(value, *concat);
    } else if (const auto* pad = node.as<op::Pad>()) {
      visit_pad(value, *pad);
    } else if (node.is<op::Broadcast>() && is_awkward_to_broadcast(value)) {
      // The copy stands for the whole broadcast: its offset ignores the repeated axes.
      const Value operand = node.operands[0];
      const Placement copy = allocate(operand, build::all_axes(node.type.rank()));
      place(value, copy, {write(operand, copy)});
    } else {
      expect(is_view(node) || node.operands.empty(), "algorithms are chosen before fusion");
    }
  }

  /// Whether a small operand's indices hold a division, such as from a channel to its group.
  /// Inlined, that would split the loops of a far larger tensor into ones too short for vectors.
  bool is_awkward_to_broadcast(Value broadcast) const {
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

  void visit_elementwise(Value value) {
    const Node& node = graph_[value];
    costs_[value] += node.is<op::Map>() ? info(node.as<op::Map>()->function).cost : cheap_cost;
    const Search search = find_host(value, [](const Group&, const Alignment&) { return nullptr; });
    if (search.group != no_group) return admit(search.group, value, search.alignment);

    const Demand& demand = demands_[value];
    const bool is_one_element = product(node.type.shape) == 1 && sources_[value].empty();
    const int limit = demand.repeated && !is_one_element ? cheap_cost : most_inlined_cost;
    if (fusion_ && !demand.in_memory && costs_[value] <= limit) return;
    note(value, search);
    const int group = start({.domain = node.type.shape, .order = inherited(value)}, value);
    admit(group, value, align_domain(result_.groups[group]));
  }

  void visit_reduce(Value value, const op::Reduce& reduce) {
    const Value operand = graph_[value].operands[0];
    const Shape domain = graph_.shape(operand);
    const bool starves = graph_.estimate(product(graph_.shape(value))) < least_rows &&
                         graph_.estimate(product(domain)) > small_domain;
    Search search = find_host(operand, [&](const Group& host, const Alignment& at) -> const char* {
      if (host.skeleton != Skeleton::Loops) return "a product's epilogue cannot reduce";
      if (host.domain != domain || at.index != generic_index(domain) ||
          (!host.reduced.empty() && host.reduced != reduce.axes)) {
        return "the producer's loops run over other rows";
      }
      return host.reduced.empty() && starves ? "too few rows to share among threads" : nullptr;
    });
    if (search.group == no_group) {
      note(value, search);
      search.group = start({.domain = domain, .order = inherited(operand)}, operand);
    }
    result_.groups[search.group].reduced = reduce.axes;
    admit(search.group, value, align_reduced(result_.groups[search.group]));
  }

  void visit_product(Value value) {
    const Node& node = graph_[value];
    const bool is_attention = node.is<op::Attention>();
    Group product{is_attention ? Skeleton::Attention : Skeleton::Tile, node.type.shape};
    for (size_t i = 0; i < (is_attention ? 3 : 2); ++i) {
      const Value operand = node.operands[i];
      std::optional<Placement> placement = locate(graph_, result_, operand);
      const bool is_panels = !is_attention && i == 1;
      if (!placement || (!is_panels && !has_usable_rows(operand, placement->offset))) {
        placement = allocate(operand, build::all_axes(graph_.rank(operand)));
        sources_[value].insert(write(operand, *placement));
      }
      product.operands.push_back(*placement);
    }
    // Batch axes lie outside or inside the rows as they do on the left. Columns are innermost.
    const int last = node.type.rank() - 1;
    product.order = order_of(graph_, graph_.shape(node.operands[0]), product.operands[0].offset);
    std::erase(product.order, last);
    product.order.push_back(last);
    const int group = start(std::move(product), value);
    admit(group, value, align_domain(result_.groups[group]));
  }

  void visit_winograd(Value value) {
    const Node& node = graph_[value];
    Group winograd{node.is<op::Winograd>() ? Skeleton::Winograd : Skeleton::WinogradInput,
                   node.type.shape, build::all_axes(node.type.rank())};
    for (const Value operand : node.operands) {
      const std::optional<Placement> placement = locate(graph_, result_, operand);
      expect(placement.has_value(), "Winograd's operands are dense");
      winograd.operands.push_back(*placement);
    }
    const int group = start(std::move(winograd), value);
    admit(group, value, align_domain(result_.groups[group]));
  }

  /// A register tile needs a row's address and a step along it to be independent.
  bool has_usable_rows(Value matrix, const Extent& offset) const {
    const int last = graph_.rank(matrix) - 1;
    return !terms_with(offset, {last}).depends_on(last - 1);
  }

  void visit_dense(Value value) {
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
  void visit_concat(Value value, const op::Concat& concat) {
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
  void visit_pad(Value value, const op::Pad& pad) {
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

  /// Memory for a value that is put together from parts, laid out like `model` unless a user cares.
  Placement assembly_site(Value value, Value model) {
    if (destinations_[value]) return *destinations_[value];
    const bool wanted_dense = std::ranges::any_of(
        uses_[value].nodes, [&](Value user) { return graph_[user].is<op::Dense>(); });
    return allocate(value, wanted_dense ? build::all_axes(graph_.rank(value)) : inherited(model));
  }

  static Placement part_of(const Placement& whole, const Shape& shape, const Shape& corner) {
    Shape index = generic_index(shape);
    for (size_t axis = 0; axis < index.size(); ++axis) index[axis] += corner[axis];
    return {whole.buffer, at_index(whole.offset, index)};
  }

  /// Has `value` written to `to`, and returns the group that does it.
  int write(Value value, const Placement& to) {
    Search search = find_host(value, [](const Group&, const Alignment&) { return nullptr; });
    if (search.group == no_group) {
      note(value, search);
      const Shape shape = graph_.shape(value);
      search.group = start({.domain = shape, .order = order_of(graph_, shape, to.offset)}, value);
      search.alignment.index = generic_index(shape);
    }
    result_.groups[search.group].writes.push_back({value, search.alignment.index, to});
    return search.group;
  }

  struct Search {
    int group = no_group;
    Alignment alignment;
    const char* refusal = nullptr;
  };
  using Objection = std::function<const char*(const Group&, const Alignment&)>;

  /// Finds a group that can compute `value`, and makes it run after all else that `value` reads.
  Search find_host(Value value, const Objection& objection) {
    if (!fusion_) return {};
    std::vector<int> candidates(sources_[value].begin(), sources_[value].end());
    std::ranges::sort(candidates, std::greater(), [&](int g) { return result_.groups[g].rank; });
    Search search;
    for (const int group : candidates) {
      Group& host = result_.groups[group];
      const bool is_last = group == candidates.front();
      const std::optional<Alignment> at = align(graph_, result_, group, value);
      const char* refusal = nullptr;
      if (!at || !reads_in_step(graph_, result_, group, value, at->index)) {
        refusal = "it reads other elements than the producer has in hand";
      } else if (!is_last && is_read_[group]) {
        refusal = "another operand is computed after the producer is needed";
      } else if (host.members.size() + host.writes.size() >= most_members) {
        refusal = "the producer's kernel is full";
      } else {
        refusal = objection(host, *at);
      }
      if (refusal == nullptr) {
        if (!is_last) host.rank = next_rank_++;
        for (const int other : candidates) is_read_[other] = is_read_[other] || other != group;
        return {group, *at};
      }
      if (search.refusal == nullptr) search.refusal = refusal;
    }
    return search;
  }

  void note(Value value, const Search& search) {
    if (search.refusal != nullptr) result_.refusals.push_back({value, search.refusal});
  }

  /// Adds a group that runs after all others, and reads what `reader` does.
  int start(Group group, std::optional<Value> reader = std::nullopt) {
    if (reader) {
      for (const int source : sources_[*reader]) is_read_[source] = true;
    }
    group.rank = next_rank_++;
    result_.groups.push_back(std::move(group));
    is_read_.push_back(false);
    return static_cast<int>(result_.groups.size()) - 1;
  }

  void admit(int group, Value value, const Alignment& alignment) {
    result_.groups[group].members.push_back(value);
    result_.fates[value].group = group;
    result_.fates[value].index = alignment.index;
    place(value, {arena_buffer(value), alignment.offset}, {group});
  }

  void place(Value value, const Placement& placement, std::set<int> writers) {
    result_.fates[value].placement = placement;
    sources_[value] = std::move(writers);
    costs_[value] = load_cost;
  }

  Axes inherited(Value value) const { return inherited_order(graph_, result_, value); }

  Extent offset_by(Value value, const Shape& strides) const {
    return dot(generic_index(graph_.shape(value)), strides);
  }

  Placement allocate(Value value, const Axes& order) {
    return {arena_buffer(value), dense_offset(graph_.shape(value), order)};
  }

  int arena_buffer(Value value) {
    const Extent bytes = product(graph_.shape(value)) * size_in_bytes(graph_.dtype(value));
    return add_buffer({Buffer::Kind::Arena, 0, bytes});
  }

  int add_buffer(Buffer buffer) {
    result_.buffers.push_back(std::move(buffer));
    return static_cast<int>(result_.buffers.size()) - 1;
  }

  const Graph& graph_;
  bool fusion_;
  PerValue<Uses> uses_;
  PerValue<Demand> demands_;
  PerValue<std::set<int>> sources_;  ///< The groups whose results reading a value reads.
  PerValue<int> costs_;              ///< What reading one element costs.
  PerValue<std::optional<Placement>> destinations_;  ///< The first output that a value is.
  Groups result_;
  std::vector<bool> is_read_;  ///< For each group, whether another depends on it.
  int next_rank_ = 0;
};

}  // namespace

Groups fuse(const Graph& graph, bool fusion) { return Fuser(graph, fusion).run(); }

}  // namespace vitrify::plan

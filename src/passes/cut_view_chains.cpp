#include "passes/cut_view_chains.h"

#include <algorithm>

#include "graph/rewrite.h"
#include "graph/views.h"

namespace vitrify::passes {
namespace {

/// Variables and operations on them in one index, written out as a tree. Beyond this, working the
/// index out costs far more than a copy.
constexpr int most_atoms = 128;
/// Divisions within one another. Each level multiplies the coefficients by a size.
constexpr int most_nesting = 2;
/// Views and bit casts along one chain. They cost nothing, so nothing else bounds how deep the
/// search through them goes into the stack.
constexpr int most_free_steps = 256;

/// The most intricate offset at which computing a value's generic element reads memory.
struct Reach {
  Extent offset;
  int atoms = 0;
};

int nesting(const Extent& offset) {
  int deepest = 0;
  for (const Term& term : offset.terms()) {
    for (const AtomPointer& atom : term.factors) {
      if (!atom->has_variables || atom->kind == Atom::Kind::Variable) continue;
      const int within = std::max(nesting(atom->left), nesting(atom->right));
      deepest = std::max(deepest, within + (atom->kind == Atom::Kind::FloorDiv ? 1 : 0));
    }
  }
  return deepest;
}

Reach measure(const Extent& offset) {
  Reach reach{offset};
  offset.for_each_atom([&](const Atom& atom) { reach.atoms += atom.has_variables ? 1 : 0; });
  return reach;
}

Reach stored(const Shape& shape) {
  return measure(dot(generic_index(shape), row_major_strides(shape)));
}

Reach find_reach(const Graph& graph, const Node& node, const PerValue<Reach>& reaches) {
  if (product(node.type.shape) == 0) return {};
  const Shape index = generic_index(node.type.shape);
  const auto through = [&](const Shape& source) {
    return measure(at_index(reaches[node.operands[0]].offset, source));
  };
  if (is_view(node)) return through(source_index(graph, node, index));

  Reach reach;
  std::span<const Value> alongside = node.operands;
  if (const auto* gather = node.as<op::Gather>()) {
    Shape source;
    for (const int from : gather->from) {
      source.push_back(from == op::Gather::indexed ? Extent(0) : index[from]);
    }
    reach = through(source);
    alongside = alongside.subspan(1);
  } else if (!node.is<op::Map>()) {
    return stored(node.type.shape);
  }
  for (const Value operand : alongside) {
    if (reaches[operand].atoms > reach.atoms) reach = reaches[operand];
  }
  return reach;
}

int count_free_steps(const Node& node, const PerValue<int>& counts) {
  if (!is_view(node) && !node.is<op::Map, op::Gather, op::Decode>()) return 0;
  int most = 0;
  for (const Value operand : node.operands) most = std::max(most, counts[operand]);
  return most + (is_view(node) || node.is(ElementOp::BitCast) ? 1 : 0);
}

}  // namespace

Graph cut_view_chains(const Graph& graph) {
  PerValue<Reach> reaches(graph);
  PerValue<int> free_steps(graph);
  for (const Input& input : graph.inputs()) reaches[input.value] = stored(graph.shape(input.value));
  return Rewriter::run(graph, [&](Rewriter& rewriter, Value value) -> std::optional<Value> {
    const Node& node = graph[value];
    Reach& reach = reaches[value] = find_reach(graph, node, reaches);
    free_steps[value] = count_free_steps(node, free_steps);
    if (reach.atoms <= most_atoms && nesting(reach.offset) <= most_nesting &&
        free_steps[value] <= most_free_steps) {
      return std::nullopt;
    }
    free_steps[value] = 0;
    reach = stored(node.type.shape);
    Graph& out = rewriter.graph();
    return out.add(op::Materialize{}, {out.add(node.operation, rewriter.operands(value))});
  });
}

}  // namespace vitrify::passes

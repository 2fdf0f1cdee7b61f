// Follows the rows of a batch through each node. What no rule covers is taken to mix them.

#include "graph/rows.h"

#include <algorithm>
#include <set>
#include <span>

#include "graph/build.h"
#include "graph/views.h"

namespace vitrify {
namespace {

/// How a value depends on the rows.
struct Dependence {
  enum class Kind : uint8_t {
    Shared,     ///< On none of them, nor on their number.
    Rows,       ///< Position p along `axis` depends on row `p / run % rows` alone.
    RowNumber,  ///< It holds that very number, and so may only index rows.
    Mixed,
  };

  Kind kind = Kind::Mixed;
  int axis = 0;
  Extent run = 1;
  std::set<int> uniform = {};  ///< The axes along which a shared value does not change.

  bool has_axis() const { return kind == Kind::Rows || kind == Kind::RowNumber; }
  bool operator==(const Dependence&) const = default;
};

using enum Dependence::Kind;
using Dependences = std::vector<Dependence>;

Dependence shared() { return {Shared}; }

Dependence moved(Dependence dependence, int axis) {
  dependence.axis = axis;
  return dependence;
}

/// Of what is computed from two values whose axes line up.
Dependence both(const Dependence& a, const Dependence& b) {
  if (a.kind == Shared && b.kind == Shared) {
    Dependence common = a;
    std::erase_if(common.uniform, [&](int axis) { return !b.uniform.contains(axis); });
    return common;
  }
  if (a.kind == Shared) return both(b, a);
  const bool agree = b.kind == Shared ? b.uniform.contains(a.axis) : a == b;
  return a.kind == Rows && agree ? a : Dependence{};
}

Dependence all(std::span<const Dependence> operands) {
  Dependence result = both(operands.front(), operands.front());
  for (const Dependence& operand : operands) result = both(result, operand);
  return result;
}

bool are_shared(std::span<const Dependence> operands) {
  return std::ranges::all_of(operands, [](const Dependence& x) { return x.kind == Shared; });
}

/// After elements have met others along `axis`, or have changed places along it.
Dependence across(Dependence dependence, int axis) {
  if (dependence.has_axis() && dependence.axis == axis) return {};
  dependence.uniform.erase(axis);
  return dependence;
}

/// With each axis i as axis `to[i]` of a result of the given rank. A negative one is consumed.
Dependence renumbered(const Dependence& dependence, const Axes& to, int rank) {
  if (dependence.has_axis()) {
    return to[dependence.axis] < 0 ? Dependence{} : moved(dependence, to[dependence.axis]);
  }
  Dependence result{dependence.kind};
  for (int axis = 0; axis < rank && dependence.kind == Shared; ++axis) {
    const auto is_constant = [&](int from) {
      return to[from] != axis || dependence.uniform.contains(from);
    };
    if (std::ranges::all_of(build::all_axes(static_cast<int>(to.size())), is_constant)) {
      result.uniform.insert(axis);
    }
  }
  return result;
}

class Follower {
 public:
  Follower(const Graph& graph, Extent rows) : graph_(graph), rows_(std::move(rows)), found_(graph) {
    rows_.for_each_atom([&](const Atom& atom) {
      if (atom.kind == Atom::Kind::Symbol) symbols_.insert(atom.id);
    });
  }

  /// Those of the outputs, given those of the inputs.
  Dependences follow(const Dependences& inputs) {
    for (const Value value : graph_.values()) {
      const Node& node = graph_[value];
      Dependences operands;
      for (const Value operand : node.operands) operands.push_back(found_[operand]);
      if (const auto* input = node.as<op::Input>()) {
        found_[value] = fitted(inputs.at(input->position), node.type.shape);
      } else if (node.is<op::Branch, op::Loop>()) {
        items_[value] = of_regions(node, operands);
      } else {
        found_[value] = fitted(of(node, operands), node.type.shape);
      }
    }
    Dependences outputs;
    for (const Output& output : graph_.outputs()) outputs.push_back(found_[output.value]);
    return outputs;
  }

 private:
  bool counts_rows(const Extent& extent) const {
    bool counts = false;
    extent.for_each_atom([&](const Atom& atom) {
      counts = counts || (atom.kind == Atom::Kind::Symbol && symbols_.contains(atom.id));
    });
    return counts;
  }
  bool counts_rows(const Shape& shape) const {
    return std::ranges::any_of(shape, [&](const Extent& size) { return counts_rows(size); });
  }
  bool counts_rows(const auto& /*attribute*/) const { return false; }

  /// Whether a stretch of the rows' axis holds every row equally often, whatever their number.
  bool is_whole(const Extent& length, const Dependence& dependence) const {
    if (length == 0) return true;
    const std::optional<Extent> times = divide_exactly(length, dependence.run * rows_);
    return times && !counts_rows(*times) && !counts_rows(dependence.run);
  }

  /// No size but that of the rows' own axis may tell their number.
  Dependence fitted(Dependence dependence, const Shape& shape) const {
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      const bool is_own = dependence.has_axis() && axis == dependence.axis;
      if (is_own ? !is_whole(shape[axis], dependence) : counts_rows(shape[axis])) return {};
      if (dependence.kind == Shared && shape[axis] == 1) dependence.uniform.insert(axis);
    }
    return dependence;
  }

  Dependence of(const Node& node, const Dependences& operands) const {
    if (const auto* item = node.as<op::Item>())
      return items_.at(node.operands[0]).at(item->position);
    if (const auto* iota = node.as<op::Iota>())
      return {counts_rows(iota->length) ? RowNumber : Shared};
    if (node.is<op::Map, op::Decode>()) return is_wrapping(node) ? operands[2] : all(operands);
    if (node.is<op::Reshape>()) return of_reshape(node, operands[0]);
    if (node.is<op::Broadcast>()) return of_broadcast(node, operands[0]);
    if (const auto* slice = node.as<op::Slice>()) {
      const Dependence& x = operands[0];
      if (x.has_axis() && x.axis == slice->axis) {
        return slice->step == 1 && is_whole(slice->start, x) ? x : Dependence{};
      }
    }
    const auto any_counts = [&](const auto&... each) { return (counts_rows(each) || ...); };
    const auto counts = [&](const auto& held) { return std::apply(any_counts, held.attributes()); };
    if (std::visit(counts, node.operation)) return {};
    if (node.is<op::Slice>()) return operands[0];
    if (const auto* permute = node.as<op::Permute>()) {
      return renumbered(operands[0], build::inverse(permute->order), node.type.rank());
    }
    if (are_shared(operands)) return shared();
    if (node.is<op::Gather>()) return of_gather(node, operands);
    if (node.is<op::Scatter>()) return of_scatter(node, operands);
    if (node.is<op::Matmul, op::Convolution, op::Attention>()) return of_product(node, operands);
    return along_axes(node, all(operands), operands);
  }

  /// `where(i < 0, i + size, i)` on the numbers of rows, which are not negative.
  bool is_wrapping(const Node& node) const {
    if (!node.is(ElementOp::Select) || found_[node.operands[2]].kind != RowNumber) return false;
    const Node& test = graph_[node.operands[0]];
    if (!test.is(ElementOp::Less) || test.operands[0] != node.operands[2]) return false;
    const std::optional<Scalar> bound = uniform_value(graph_, test.operands[1]);
    return bound && bound->as_real() == 0;
  }

  static Dependence along_axes(const Node& node, Dependence x, const Dependences& operands) {
    if (const auto* extend = node.as<op::Extend>()) return across(x, extend->axis);
    if (const auto* unfold = node.as<op::Unfold>()) return across(x, unfold->axis);
    if (const auto* sort = node.as<op::Sort>()) return across(x, sort->axis);
    if (const auto* concat = node.as<op::Concat>()) {
      const bool are_whole = std::ranges::count(operands, x) == std::ssize(operands);
      return are_whole ? x : across(x, concat->axis);
    }
    if (const auto* reduce = node.as<op::Reduce>()) {
      for (const int axis : reduce->axes) x = across(x, axis);
      return x;
    }
    const auto* pad = node.as<op::Pad>();
    const bool is_kept = pad && x.has_axis() && pad->before[x.axis] == 0 && pad->after[x.axis] == 0;
    return is_kept ? x : Dependence{};
  }

  Dependence of_reshape(const Node& node, const Dependence& x) const {
    const Shape from = graph_.shape(node.operands[0]);
    const Shape& to = node.type.shape;
    const Shape old_strides = row_major_strides(from);
    const Shape strides = row_major_strides(to);
    Dependence result{x.kind == Shared ? Shared : Mixed};
    for (int axis = 0; axis < std::ssize(to); ++axis) {
      if (strides[axis] == 0) continue;
      for (const int old : x.uniform) {
        if (old_strides[old] == strides[axis] && from[old] == to[axis]) result.uniform.insert(axis);
      }
      if (!x.has_axis()) continue;
      const std::optional<Extent> run = divide_exactly(x.run * old_strides[x.axis], strides[axis]);
      if (run && *run != 0 && is_whole(to[axis], {x.kind, axis, *run})) return {x.kind, axis, *run};
    }
    return result;
  }

  Dependence of_broadcast(const Node& node, Dependence x) const {
    const Shape& shape = node.type.shape;
    for (int axis = 0; axis < std::ssize(shape) && x.kind == Shared; ++axis) {
      if (!counts_rows(shape[axis])) continue;
      const std::optional<Extent> run = divide_exactly(shape[axis], rows_);
      x = run ? Dependence{Rows, axis, *run} : Dependence{};
    }
    return x;
  }

  /// A tensor's dependence in the axes of the `indices` with which it is read or written. Takes
  /// from those the one that only picks each row's own part.
  Dependence as_indexed(const Dependence& x, const Shape& shape, const Axes& from, int rank,
                        Dependences& indices) const {
    if (!x.has_axis() || from[x.axis] != op::Gather::indexed) return renumbered(x, from, rank);
    const auto earlier = std::count(from.begin(), from.begin() + x.axis, op::Gather::indexed);
    Dependence& index = indices.at(earlier);
    if (index.kind != RowNumber || x.kind != Rows || shape[x.axis] != rows_) return {};
    index.kind = Rows;
    return index;
  }

  Dependence of_gather(const Node& node, const Dependences& operands) const {
    Dependences parts(operands.begin() + 1, operands.end());
    const Dependence source = as_indexed(operands[0], graph_.shape(node.operands[0]),
                                         node.as<op::Gather>()->from, node.type.rank(), parts);
    return both(source, all(parts));
  }

  Dependence of_scatter(const Node& node, const Dependences& operands) const {
    const auto& scatter = *node.as<op::Scatter>();
    const Dependence& x = operands[0];
    if (x.kind != Rows || scatter.starts[x.axis] != 0 || scatter.steps[x.axis] != 1) return {};
    const Shape updates = graph_.shape(node.operands[1]);
    Dependences parts(operands.begin() + 2, operands.end());
    const Dependence target =
        as_indexed(x, node.type.shape, scatter.from, static_cast<int>(updates.size()), parts);
    parts.push_back(operands[1]);
    const bool is_own = both(target, all(parts)).kind == Rows;
    return is_own && updates[target.axis] == node.type.shape[x.axis] ? x : Dependence{};
  }

  static Dependence of_product(const Node& node, const Dependences& operands) {
    const int rank = node.type.rank();
    if (node.is<op::Convolution>()) {
      const bool is_batch = operands[0].kind == Rows && operands[0].axis == 0;
      return is_batch && are_shared(std::span(operands).subspan(1)) ? operands[0] : Dependence{};
    }
    if (node.is<op::Attention>()) return across(across(all(operands), rank - 1), rank - 2);
    if (!are_shared(std::span(operands).subspan(2))) return {};
    Axes left = build::all_axes(rank);
    Axes right = left;
    left[rank - 1] = right[rank - 2] = -1;
    const Dependence product =
        both(renumbered(operands[0], left, rank), renumbered(operands[1], right, rank));
    return operands.size() > 2 ? across(product, rank - 1) : product;
  }

  /// All rows must go the same way, and as many times.
  Dependences of_regions(const Node& node, Dependences operands) const {
    if (const auto* branch = node.as<op::Branch>()) {
      const Dependences inputs(operands.begin() + 1, operands.end());
      Dependences items = Follower(*branch->then, rows_).follow(inputs);
      const Dependences others = Follower(*branch->otherwise, rows_).follow(inputs);
      for (size_t i = 0; i < items.size(); ++i) {
        items[i] = operands[0].kind == Shared ? both(items[i], others.at(i)) : Dependence{};
      }
      return items;
    }
    const Graph& body = *node.as<op::Loop>()->body;
    for (Dependences earlier; earlier != operands;) {
      earlier = operands;
      for (size_t i = 0; const Dependence& next : Follower(body, rows_).follow(earlier)) {
        operands[i] = both(earlier[i], next);
        ++i;
      }
    }
    return operands[0].kind == Shared ? operands : Dependences(operands.size());
  }

  const Graph& graph_;
  Extent rows_;
  std::set<int> symbols_;  ///< Those in `rows_`.
  PerValue<Dependence> found_;
  std::map<Value, Dependences> items_;  ///< By branch or loop.
};

}  // namespace

bool keeps_rows_apart(const Graph& graph) {
  std::optional<Extent> rows;
  const auto has_rows = [&](Value value) {
    if (graph.rank(value) > 0 && !rows) rows = graph.shape(value)[0];
    return graph.rank(value) > 0 && graph.shape(value)[0] == *rows;
  };
  Dependences inputs;
  for (const Input& input : graph.inputs()) {
    if (!input.is_weight && !has_rows(input.value)) return false;
    inputs.push_back({input.is_weight ? Shared : Rows});
  }
  if (!rows || *rows == 0 || !std::ranges::all_of(graph.outputs(), has_rows, &Output::value)) {
    return false;
  }
  const Dependence by_row{Rows};
  const auto is_by_row = [&](const Dependence& output) { return both(by_row, output) == by_row; };
  return *rows == 1 || std::ranges::all_of(Follower(graph, *rows).follow(inputs), is_by_row);
}

}  // namespace vitrify

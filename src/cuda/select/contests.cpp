#include "cuda/select/contests.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "base/text.h"
#include "cuda/select/products.h"
#include "graph/build.h"
#include "graph/print.h"
#include "graph/rewrite.h"
#include "graph/views.h"

namespace vitrify::cuda {
namespace {

/// `value` without its repeats, in `dtype`, if that holds it exactly. A mask of zeros and minus
/// infinities fits any.
std::optional<Value> exactly(Graph& graph, Value value, DType dtype) {
  if (const std::optional<Value> narrow =
          dtype == DType::F32 ? value : narrowed(graph, value, dtype))
    return narrow;
  const Node& source = graph[without_views(graph, value)];
  const auto fits = [&](Value side) {
    const std::optional<Scalar> number = uniform_value(graph, side);
    return number && fits_any_float(*number);
  };
  if (!source.is(ElementOp::Select) || !fits(source.operands[1]) || !fits(source.operands[2]))
    return std::nullopt;
  return build::broadcast(graph, build::cast(graph, one_per_group(graph, value, -1, 0), dtype),
                          graph.shape(value));
}

/// Whether PyTorch has a kernel that does just what `node` does.
bool has_challenger(const Graph& graph, const Node& node) {
  if (!node.is<op::Matmul, op::Convolution, op::Attention>() || node.type.dtype != DType::F32)
    return false;
  for (const Value operand : node.operands) {
    const Node& source = graph[without_views(graph, operand)];
    const Value stored =
        is_widening_cast(graph, source) ? source.operands[0] : without_views(graph, operand);
    if (graph[stored].is<op::Decode, op::Spread>() || !is_float(graph.dtype(stored)) ||
        product(graph.shape(operand)).range().low == 0) {
      return false;
    }
  }
  if (const auto* geometry = node.as<op::Convolution>()) {
    return geometry->before == geometry->after && (node.type.rank() == 4 || node.type.rank() == 5);
  }
  const auto* attention = node.as<op::Attention>();
  // Heads that share their keys would each need a copy.
  return attention == nullptr ||
         (node.type.rank() == 4 && attention->zeros_if_blind && !attention->bias_hides &&
          !(attention->causal && node.operands.size() == 4) &&
          (node.type.shape[1] == 1 || group_along(graph, node.operands[1], 1) == 1));
}

/// The operands as PyTorch's kernel would take them, which gives a result of their type.
std::optional<Values> operands_for(Graph& graph, Values operands, DType dtype) {
  for (Value& operand : operands) {
    const std::optional<Value> narrow = exactly(graph, operand, dtype);
    if (!narrow) return std::nullopt;
    operand = *narrow;
  }
  return operands;
}

/// In float32, with its bias, as `node` gives it.
Value call_library(Graph& graph, const Node& node, Values operands, const Shape& result) {
  const DType dtype = graph.dtype(operands[0]);
  const int last = graph.rank(operands[0]) - 1;
  LibraryProduct call{std::string(vitrify::name(node.operation))};
  Shape shape = result;
  std::optional<Value> bias;
  if (const auto* geometry = node.as<op::Convolution>()) {
    call.geometry = *geometry;
    call.multiply_adds = product(result) * floor_div(product(graph.shape(operands[1])), result[1]);
    if (operands.size() == 3) bias = build::along_axis(graph, operands[2], 1, last + 1);
    operands = {build::move_axis(graph, operands[0], 1, last),
                graph.add(op::Materialize{}, {build::move_axis(graph, operands[1], 1, last)})};
    std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  } else if (const auto* attention = node.as<op::Attention>()) {
    call.attention = *attention;
    call.multiply_adds =
        (product(graph.shape(operands[0])) + product(result)) * graph.shape(operands[1])[last - 1];
  } else {
    call.multiply_adds = product(result) * graph.shape(operands[0]).back();
    operands[1] = transposed(graph, operands[1]);
  }
  for (const Value operand : operands) call.types.push_back(graph[operand].type);
  call.types.push_back({dtype, shape});
  Value sums = build::cast(graph, graph.add(operation(call), operands), DType::F32);
  if (node.is<op::Convolution>()) sums = build::move_axis(graph, sums, last, 1);
  return bias ? build::map(graph, ElementOp::Add, {sums, build::cast(graph, *bias, DType::F32)})
              : sums;
}

class Organizer {
 public:
  explicit Organizer(const Graph& graph)
      : graph_(graph), scratch_(graph), uses_(find_uses(graph)), frozen_(find_frozen(graph)) {}

  /// The type to which each use of `value` rounds it first, or else float32.
  DType result_dtype(Value value) const {
    const Uses& uses = uses_[value];
    const bool is_rounded =
        uses.count() == 1 && uses.outputs == 0 && graph_[uses.nodes[0]].is(ElementOp::Cast);
    return is_rounded && is_half(graph_.dtype(uses.nodes[0])) ? graph_.dtype(uses.nodes[0])
                                                              : DType::F32;
  }

  std::optional<Contest> contest_for(Value value) {
    const Node& node = graph_[value];
    if (frozen_[value] || !has_challenger(graph_, node)) return std::nullopt;
    DType dtype = result_dtype(value);
    // A float32 layer may be followed by a cast, and a 16-bit one by work in float32.
    if (!operands_for(scratch_, node.operands, dtype)) dtype = DType::F32;
    if (dtype == DType::F32 &&
        is_half(scratch_.dtype(as_multiplied(scratch_, {node.operands[0], node.operands[1]})[0]))) {
      return std::nullopt;
    }
    dtypes_[value] = dtype;
    const auto describe = [&](Value operand) {
      return join(typical_shape(operand), "x", [](const Extent& size) { return size.to_string(); });
    };
    return Contest{
        fmt::format("{} of {} in {}", vitrify::name(node.operation),
                    join(std::span(node.operands).first(2), " and ", describe),
                    vitrify::name(dtype)),
        alone(value, dtype, false), alone(value, dtype, true),
        has_epilogue(value) || (node.is<op::Convolution>() && node.operands.size() == 3)};
  }

  DType dtype_of(Value value) const { return dtypes_.at(value); }

 private:
  Shape typical_shape(Value value) const {
    Shape shape = graph_.shape(value);
    for (Extent& size : shape) size = graph_.estimate(size);
    return shape;
  }

  bool has_epilogue(Value value) const {
    return uses_[value].outputs > 0 || std::ranges::any_of(uses_[value].nodes, [&](Value user) {
             const Node& node = graph_[user];
             return is_rearrangement(node) || node.is(ElementOp::Cast)
                        ? has_epilogue(user)
                        : node.is<op::Map, op::Concat>();
           });
  }

  /// An input that stands for an operand, with the same repeats. An activation passes through a
  /// kernel first, as it would in the model.
  Value stand_in(Graph& out, const Node& node, size_t position, DType dtype) const {
    const Value operand = node.operands[position];
    const Shape whole = typical_shape(operand);
    const int last = graph_.rank(operand) - 1;
    const auto* geometry = node.as<op::Convolution>();
    const bool upsamples = geometry && position == 0 &&
                           can_fold_upsampling(graph_, *geometry, operand, node.operands[1]);
    Shape shape = whole;
    for (int axis = 0; axis <= last; ++axis) {
      if (upsamples && axis >= 2) shape[axis] = floor_div(shape[axis], 2);
      if (position == 3 && axis < last && group_along(graph_, operand, axis) == 0) shape[axis] = 1;
    }
    // Channels, or the depth, are innermost.
    const int inner = geometry && last > 0                     ? 1
                      : node.is<op::Matmul>() && position == 1 ? last - 1
                                                               : last;
    std::rotate(shape.begin() + inner, shape.begin() + inner + 1, shape.end());
    Value value = out.add_input({dtype, shape}, row_major_strides(shape), frozen_[operand]);
    if (!frozen_[operand]) {
      const Value made = build::map(out, ElementOp::Neg, {build::cast(out, value, DType::F32)});
      value = out.add(op::Materialize{}, {build::cast(out, made, dtype)});
    }
    value = build::move_axis(out, value, last, inner);
    for (int axis = 2; upsamples && axis <= last; ++axis)
      value = build::repeat_in_groups(out, value, axis, 2, whole[axis]);
    return build::broadcast(out, value, whole);
  }

  Graph alone(Value value, DType dtype, bool is_theirs) const {
    const Node& node = graph_[value];
    Graph out;
    Values operands;
    for (size_t i = 0; i < node.operands.size(); ++i)
      operands.push_back(stand_in(out, node, i, dtype));
    Values wide = operands;
    for (Value& operand : wide) operand = build::cast(out, operand, DType::F32);
    Value result = out.add(node.operation, wide);
    if (is_theirs) result = call_library(out, node, operands, out.shape(result));
    if (node.is<op::Convolution>()) result = build::move_axis(out, result, 1, node.type.rank() - 1);
    out.add_output(build::cast(out, result, dtype), row_major_strides(out.shape(result)));
    return out;
  }

  const Graph& graph_;
  Graph scratch_;  ///< A copy, to which questions may add.
  PerValue<Uses> uses_;
  PerValue<bool> frozen_;
  std::map<Value, DType> dtypes_;
};

}  // namespace

Graph hold_contests(const Graph& graph, const Referee& referee) {
  Organizer organizer(graph);
  std::vector<Contest> contests;
  std::map<std::pair<std::string, bool>, size_t> numbers;
  std::map<Value, size_t> entries;
  for (const Value value : graph.values()) {
    std::optional<Contest> contest = organizer.contest_for(value);
    if (!contest) continue;
    const auto [known, is_new] =
        numbers.try_emplace({to_string(contest->ours), contest->is_charged}, contests.size());
    if (is_new) contests.push_back(std::move(*contest));
    ++contests[entries[value] = known->second].count;
  }
  if (contests.empty()) return graph;
  const std::vector<bool> verdicts = referee(contests);
  return Rewriter::run(graph, [&](Rewriter& rewriter, Value value) -> std::optional<Value> {
    if (!entries.contains(value) || !verdicts.at(entries[value])) return std::nullopt;
    Graph& out = rewriter.graph();
    const std::optional<Values> operands =
        operands_for(out, rewriter.operands(value), organizer.dtype_of(value));
    if (!operands) return std::nullopt;
    return call_library(out, graph[value], *operands, graph.shape(value));
  });
}

}  // namespace vitrify::cuda

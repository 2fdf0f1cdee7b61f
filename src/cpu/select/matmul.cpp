#include "cpu/select/matmul.h"

#include "cpu/select/integer_matmul.h"
#include "cpu/select/operations.h"
#include "cpu/select/panels.h"
#include "graph/build.h"
#include "graph/encoded.h"
#include "graph/views.h"

namespace vitrify::cpu {
namespace {

using enum ElementOp;

/// Up to this depth, writing a product and reading it back takes longer than computing it.
constexpr int64_t thin_depth = 16;
/// With fewer rows or columns the result stays in the cache, or the weights are better streamed.
constexpr int64_t least_thin_side = 64;

Value multiply_packed(Graph& graph, const Target& target, const Packing& packing, Value left,
                      Value right, std::optional<Value> side = std::nullopt) {
  const int64_t multiple = std::max<int64_t>(packing.step_depth(), packing.group);
  PanelMatmul matmul =
      plan_matmul(target, packing, all_rows(graph, left), graph.shape(right).back());
  // With narrow weights a tile's width decides the order of its sums, which the cores must not.
  if (packing != Packing() || is_half(graph.dtype(right))) matmul.narrow_vectors = 0;
  const int64_t width = panel_width(target, matmul, packing.sum_dtype(graph.dtype(left)));
  Values operands = pack_right_side(graph, packing, right, multiple, width);
  operands.insert(operands.begin(), packing.dot ? left : fill_left_side(graph, left, multiple));
  if (side) operands.push_back(pack_panels(graph, *side, width));
  return graph.add(operation(matmul), operands);
}

/// A row of scales and a row of offsets for each group, which apply to codes in the format's unit.
Value scales_and_offsets(Graph& graph, const Encoded& right, int64_t group) {
  const int axis = graph.rank(right.codes) - 2;
  const Value scales = one_per_group(graph, right.scales, axis, group);
  Values rows{build::with_number(graph, Mul, scales, info(right.format).unit()),
              offsets_from_code_zero(graph, right, group)};
  Shape shape = build::common_shape(graph, rows);
  shape[axis] = ceil_div(graph.shape(right.codes)[axis], group);
  shape.back() = graph.shape(right.codes).back();
  for (Value& row : rows) row = build::cut(graph, build::broadcast(graph, row, shape), axis, 1);
  const Value both = build::merge(graph, build::concat(graph, rows, axis + 1), axis);
  shape[axis] *= 2;
  std::ranges::copy(std::span(graph[right.codes].type.shape).first(axis), shape.begin());
  return build::broadcast(graph, both, shape);
}

/// Floats times codes, which the tile decodes.
std::optional<Value> multiply_by_codes(Graph& graph, const Target& target, Value left,
                                       const Encoded& right) {
  const FormatInfo& format = info(right.format);
  const int axis = graph.rank(right.codes) - 2;
  if (graph.dtype(right.codes) != format.dtype) return std::nullopt;
  Packing packing{.format = right.format, .group = group_along(graph, right, axis)};
  if (packing.group == 0 && right.zero == 0 && !right.offsets) {
    // Bytes are widened fastest as they are loaded.
    if (right.format == Format::Int8) packing = {.sparse = graph[right.codes].is<op::Spread>()};
    const Value scales =
        build::with_number(graph, Mul, one_per_group(graph, right.scales, axis, 0), format.unit());
    return build::map(graph, Mul,
                      {multiply_packed(graph, target, packing, left, right.codes), scales});
  }
  if (packing.group % packing.step_depth() != 0) return std::nullopt;
  const int64_t depth = graph.shape(right.codes)[axis].constant_term();
  packing.group = group_to_use(packing.group, depth, packing.step_depth());
  return multiply_packed(graph, target, packing, left, right.codes,
                         scales_and_offsets(graph, right, packing.group));
}

/// Any way that suits how the two sides are stored.
std::optional<Value> multiply_as_stored(Graph& graph, const Target& target, Value left,
                                        Value right) {
  if (const std::optional<Value> result = multiply_integers(graph, target, left, right)) {
    return result;
  }
  if (const std::optional<Encoded> encoded = as_encoded(graph, right)) {
    return multiply_by_codes(graph, target, left, *encoded);
  }
  if (const Value stored = as_stored(graph, right); graph[stored].is<op::Spread>()) {
    if (graph.dtype(left) != DType::F32) return std::nullopt;
    return multiply_packed(graph, target, {.sparse = true}, left, stored);
  }
  const std::optional<Packing> packing = bfloat16_packing(target, most_rows(graph, left));
  const std::optional<Value> half_left = as_bfloat16(graph, left);
  const std::optional<Value> half_right = as_bfloat16(graph, right);
  if (!packing || !half_left || !half_right) return std::nullopt;
  return multiply_bfloat16(graph, target, *packing,
                           fill_left_side(graph, *half_left, packing->step_depth()), *half_right);
}

}  // namespace

Value multiply(Graph& graph, const Target& target, Value left, Value right) {
  const bool has_known_depth = graph.shape(left).back().is_constant();
  const std::optional<Value> result =
      has_known_depth ? multiply_as_stored(graph, target, left, right) : std::nullopt;
  return result ? *result : multiply_packed(graph, target, {}, left, right);
}

bool chooses_weights(const Graph& graph, const PerValue<bool>& frozen, Value value) {
  const Node* right = &graph[graph[value].operands[1]];
  if (is_widening_cast(graph, *right)) right = &graph[right->operands[0]];
  const auto* gather = right->as<op::Gather>();
  if (gather == nullptr || gather->from != Axes{op::Gather::indexed, 1, 2}) return false;
  const Value weights = right->operands[0];
  const Extent choice = element_shown(graph, right->operands[1]);
  return frozen[weights] && right->type.rank() == 3 && !choice.depends_on(1) &&
         !choice.depends_on(2) &&
         std::ranges::equal(std::span(right->type.shape).last(2),
                            std::span(graph[weights].type.shape).last(2));
}

Value multiply_by_chosen(Graph& graph, const Target& target, Value left, Value right) {
  const Values parts =
      graph[graph[right].is<op::Gather>() ? right : graph[right].operands[0]].operands;
  const Shape shape = graph.shape(right);
  const Value choices = build::slice(graph, build::slice(graph, parts[1], 1, 0, 1), 2, 0, 1);
  const PanelMatmul matmul{
      .tile_rows = target.isa.tile_rows, .columns = shape[2], .is_indirect = true};
  return graph.add(operation(matmul),
                   {left, pack_panels(graph, parts[0], target.panel_width(graph.dtype(left))),
                    build::reshape(graph, choices, {shape[0]})});
}

bool is_thin_addend(const Graph& graph, const PerValue<Uses>& uses, Value value) {
  const Node& node = graph[value];
  const int64_t depth = graph.shape(node.operands[0]).back().constant().value_or(0);
  if (!is_float(node.type.dtype) || depth == 0 || depth > thin_depth ||
      graph.estimate(node.type.shape.end()[-2]) < least_thin_side ||
      graph.estimate(node.type.shape.back()) < least_thin_side) {
    return false;
  }
  while (uses[value].count() == 1 && uses[value].outputs == 0) {
    value = uses[value].nodes[0];
    if (!graph[value].is<op::Reshape>()) return graph[value].is(Add);
  }
  return false;
}

Value multiply_term_by_term(Graph& graph, Value left, Value right) {
  const int last = graph.rank(left) - 1;
  left = graph.add(op::Materialize{}, {left});
  right = graph.add(op::Materialize{}, {right});
  const auto factors = [&](int64_t k) {
    return Values{build::slice(graph, left, last, k, 1),
                  build::slice(graph, right, last - 1, k, 1)};
  };
  Value sum = build::map(graph, Mul, factors(0));
  for (int64_t k = 1; k < graph.shape(left)[last].constant_term(); ++k) {
    Values operands = factors(k);
    operands.push_back(sum);
    sum = build::map(graph, MulAdd, operands);
  }
  return sum;
}

bool is_used_once(const Graph& graph, const PerValue<bool>& frozen, Value value) {
  const Value right = graph[value].operands[1];
  return is_float(graph.dtype(value)) && graph.shape(value).end()[-2] == 1 &&
         !frozen[without_views(graph, right)] && !is_stored_narrow(graph, right);
}

Value multiply_in_place(Graph& graph, Value left, Value right) {
  const int last = graph.rank(left) - 1;
  const Value terms =
      build::map(graph, Mul, {build::move_axis(graph, left, last, last - 1), right});
  return build::reduce(graph, Add, terms, {last - 1});
}

std::optional<Packing> bfloat16_packing(const Target& target, int64_t rows) {
  if (!target.fastest(DType::BF16, rows)) return std::nullopt;
  return packing_for_dot(target, DType::BF16, rows);
}

std::optional<Value> as_bfloat16(Graph& graph, Value value) {
  if (graph.dtype(value) != DType::F32) return std::nullopt;
  const Value stored = as_stored(graph, value);
  return graph.dtype(stored) == DType::BF16 ? std::optional(stored) : std::nullopt;
}

Value multiply_bfloat16(Graph& graph, const Target& target, const Packing& packing, Value left,
                        Value right) {
  return multiply_packed(graph, target, packing, left, right);
}

}  // namespace vitrify::cpu

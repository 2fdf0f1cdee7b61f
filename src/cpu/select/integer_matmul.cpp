#include "cpu/select/integer_matmul.h"

#include <numeric>

#include "cpu/select/operations.h"
#include "cpu/select/panels.h"
#include "graph/build.h"
#include "graph/views.h"

namespace vitrify::cpu {
namespace {

using enum ElementOp;
using build::cut;
using build::with_number;

/// Deeper sums of bytes could pass the range of int32.
constexpr int64_t most_depth = (int64_t{1} << 31) / (int64_t{383} * 128);

Value widen(Graph& graph, Value value) { return build::cast(graph, value, DType::I32); }

/// The terms that Winograd's inner product adds for one side, summed along `axis`.
Value own_products(Graph& graph, Value side, int axis) {
  constexpr int64_t half = int64_t{2} * Packing::crossing;
  Shape shape = graph.shape(side);
  shape[axis] = 1;
  const Value runs = cut(graph, side, axis, 2 * half);
  const auto part = [&](int64_t start) {
    return widen(graph, build::slice(graph, runs, axis + 1, start, half));
  };
  const Value products = build::map(graph, Mul, {part(0), part(half)});
  return build::reshape(graph, build::reduce(graph, Add, products, {axis, axis + 1}), shape);
}

/// x86 multiplies bytes if one side is unsigned. Where the codes can be that one, the left side
/// needs no shift, and so the panels need no totals to undo it with. Without VNNI they must also be
/// small enough for sums of int16.
DType dot_for(const Target& target, Format format) {
  const DType dot = target.isa.integer_dot().value();
  if (info(format).lowest < 0) return dot;
  return dot != DType::I16 || Packing{.format = format}.slices_in_int16() > 0 ? DType::I8 : dot;
}

Packing packing_for(const Graph& graph, const Target& target, Value left, Format format,
                    Value right) {
  Packing packing = packing_for_dot(target, dot_for(target, format), most_rows(graph, left));
  packing.format = format;
  packing.sparse = format == Format::Int8 && graph[right].is<op::Spread>();
  return packing;
}

/// The sums of a `PanelMatmul` with these operands, less what the dot product added. `right` holds
/// the panels' codes.
Value exact_sums(Graph& graph, const PanelMatmul& matmul, const Values& operands, int64_t zero,
                 Value right) {
  const int last = graph.rank(right) - 1;
  const Value sums = graph.add(operation(matmul), operands);
  if (matmul.packing.is_crossed()) {
    const Value by_row = own_products(graph, operands[0], last);
    return build::map(
        graph, Sub, {build::map(graph, Sub, {sums, by_row}), own_products(graph, right, last - 1)});
  }
  if (zero == 0) return sums;
  const Value totals = build::reduce(graph, Add, widen(graph, right), {last - 1});
  return build::map(graph, Sub, {sums, with_number(graph, Mul, totals, static_cast<double>(zero))});
}

/// A product of codes whose scales change along the depth, or whose weights have offsets. Axis
/// `axis_` of its sums counts the groups.
class GroupedProduct {
 public:
  GroupedProduct(Graph& graph, const Target& target, const Packing& packing, const Encoded& right,
                 int64_t group)
      : graph_(graph),
        target_(target),
        right_(right),
        packing_(packing),
        group_(group),
        axis_(graph.rank(right.codes) - 2),
        columns_(graph.shape(right.codes).back()),
        groups_(ceil_div(graph.shape(right.codes)[axis_], group)) {}

  Value multiply(DotOperand left, Value left_scales) {
    left.value = rows_by_group(fill_left_side(graph_, left.value, group_, left.zero), group_);
    left_scales = rows_by_group(one_per_group(graph_, left_scales, axis_ + 1, group_), 1);
    const Value right_scales = one_per_group(graph_, right_.scales, axis_, group_);
    const bool has_offsets = right_.offsets || right_.zero != 0;
    const bool scales_last = !has_offsets && graph_.shape(right_scales)[axis_] == 1;

    Value terms = build::cast(graph_, sums(left), DType::F32);
    if (!scales_last) terms = build::map(graph_, Mul, {terms, cut(graph_, right_scales, axis_, 1)});
    if (has_offsets) {
      const Value centred =
          with_number(graph_, Sub, widen(graph_, left.value), static_cast<double>(left.zero));
      const Value totals =
          build::cast(graph_, build::reduce(graph_, Add, centred, {axis_ + 2}), DType::F32);
      terms = build::map(graph_, MulAdd, {totals, cut(graph_, offsets(), axis_, 1), terms});
    }
    terms = build::map(graph_, Mul, {terms, left_scales});
    if (groups_ != 1) terms = build::reduce(graph_, Add, terms, {axis_});
    terms = build::merge(graph_, terms, axis_);
    return scales_last ? build::map(graph_, Mul, {terms, right_scales}) : terms;
  }

 private:
  /// [batch..., M, groups * piece] as [batch..., groups, M, piece].
  Value rows_by_group(Value value, int64_t piece) const {
    return build::move_axis(graph_, cut(graph_, value, axis_ + 1, piece), axis_ + 1, axis_);
  }

  /// Where the weights' own groups are longer than the product's, each offset is prepared once.
  Value offsets() const {
    const int64_t own = std::max(group_along(graph_, right_, axis_), group_);
    const Value each = offsets_from_code_zero(graph_, right_, own);
    if (graph_.shape(each)[axis_] == 1) return each;
    return build::repeat_in_groups(graph_, each, axis_, own / group_, groups_);
  }

  Value sums(const DotOperand& left) const {
    Values operands{left.value};
    PanelMatmul matmul =
        plan_matmul(target_, packing_, floor_div(all_rows(graph_, left.value), groups_), columns_);
    matmul.in_groups = groups_ != 1;
    const int64_t width = panel_width(target_, matmul, DType::I32);
    for (const Value panels : pack_right_side(graph_, packing_, right_.codes, group_, width)) {
      const int64_t rows = floor_div(graph_.shape(panels)[axis_ + 1], groups_).constant_term();
      operands.push_back(
          build::move_axis(graph_, cut(graph_, panels, axis_ + 1, rows), axis_ + 1, axis_));
    }
    const Value codes =
        cut(graph_, build::pad_to_multiple(graph_, right_.codes, axis_, group_), axis_, group_);
    return exact_sums(graph_, matmul, operands, left.zero, codes);
  }

  Graph& graph_;
  const Target& target_;
  const Encoded& right_;
  Packing packing_;
  int64_t group_;
  int axis_;
  Extent columns_;
  Extent groups_;
};

Value sum_whole_rows(Graph& graph, const Target& target, DotOperand left, Format format,
                     Value right) {
  const int step = packing_for(graph, target, left.value, format, right).step_depth();
  left.value = fill_left_side(graph, left.value, step, left.zero);
  return sum_codes(graph, target, left, format, right);
}

std::optional<Value> multiply_codes(Graph& graph, const Target& target, const Encoded& left,
                                    const Encoded& right) {
  if (!target.isa.integer_dot()) return std::nullopt;
  const int last = graph.rank(left.codes) - 1;
  const int64_t depth = graph.shape(left.codes)[last].constant_term();
  const Packing packing = packing_for(graph, target, left.codes, right.format, right.codes);
  const int64_t step = packing.step_depth();
  const int64_t group =
      std::gcd(group_along(graph, left, last), group_along(graph, right, last - 1));
  if (!suits_integer_dot(graph, target, left, right, group > 0 ? group : depth) ||
      group % step != 0 || (left.offsets && group_along(graph, *left.offsets, last) != 0)) {
    return std::nullopt;
  }

  const DotOperand operand = for_integer_dot(graph, target, left.codes, left.zero, right.format);
  Value result;
  if (group > 0 || right.offsets || right.zero != 0) {
    const int64_t length = group_to_use(group, depth, step);
    result = GroupedProduct(graph, target, packing, right, length).multiply(operand, left.scales);
  } else {
    const Value sums = sum_whole_rows(graph, target, operand, right.format, right.codes);
    result = build::cast(graph, sums, DType::F32);
    result = build::map(graph, Mul, {result, one_per_group(graph, left.scales, last, 0)});
    result = build::map(graph, Mul, {result, one_per_group(graph, right.scales, last - 1, 0)});
  }
  if (!left.offsets) return result;
  const Value totals = build::reduce(graph, Add, build::decode(graph, right), {last - 1});
  return build::map(graph, MulAdd, {one_per_group(graph, *left.offsets, last, 0), totals, result});
}

}  // namespace

bool suits_integer_dot(const Graph& graph, const Target& target, const Encoded& left,
                       const Encoded& right, const Extent& depth) {
  // Padding is filled with the zero.
  const DType byte = graph.dtype(left.codes);
  const bool holds_zero = Scalar::integer(byte, left.zero).as_integer() == left.zero;
  return target.isa.integer_dot() && holds_zero && depth.range().high <= most_depth &&
         info(left.format).is_integer() && info(right.format).is_integer() &&
         graph.dtype(right.codes) == info(right.format).dtype;
}

DotOperand for_integer_dot(Graph& graph, const Target& target, Value codes, int64_t zero,
                           Format right) {
  const DType dtype = dot_for(target, right);
  const auto lowest = [](DType byte) { return Scalar::lowest(byte).as_integer(); };
  const int64_t shift = dtype == DType::I16 ? -zero : lowest(dtype) - lowest(graph.dtype(codes));
  if (shift != 0) codes = with_number(graph, Add, widen(graph, codes), static_cast<double>(shift));
  return {build::cast(graph, codes, dtype), zero + shift};
}

Value sum_codes(Graph& graph, const Target& target, const DotOperand& left, Format format,
                Value right) {
  const Packing packing = packing_for(graph, target, left.value, format, right);
  const PanelMatmul matmul =
      plan_matmul(target, packing, all_rows(graph, left.value), graph.shape(right).back());
  Values operands = pack_right_side(graph, packing, right, packing.step_depth(),
                                    panel_width(target, matmul, DType::I32));
  operands.insert(operands.begin(), left.value);
  const Value codes =
      build::pad_to_multiple(graph, right, graph.rank(right) - 2, packing.step_depth());
  return exact_sums(graph, matmul, operands, left.zero, codes);
}

std::optional<Value> multiply_integers(Graph& graph, const Target& target, Value left,
                                       Value right) {
  if (graph.dtype(left) == DType::I32 && target.isa.integer_dot()) {
    left = as_stored(graph, left);
    right = as_stored(graph, right);
    const bool is_byte = graph.dtype(left) == DType::I8 || graph.dtype(left) == DType::U8;
    if (!is_byte || graph.dtype(right) != DType::I8) return std::nullopt;
    const DotOperand operand = for_integer_dot(graph, target, left, 0, Format::Int8);
    return sum_whole_rows(graph, target, operand, Format::Int8, right);
  }
  const std::optional<Encoded> a = as_encoded(graph, left);
  const std::optional<Encoded> b = as_encoded(graph, right);
  return a && b ? multiply_codes(graph, target, *a, *b) : std::nullopt;
}

Value offsets_from_code_zero(Graph& graph, const Encoded& right, int64_t group) {
  const int axis = graph.rank(right.codes) - 2;
  const Value shift = with_number(graph, Mul, one_per_group(graph, right.scales, axis, group),
                                  static_cast<double>(-right.zero));
  if (!right.offsets) return shift;
  return build::map(graph, Add, {shift, one_per_group(graph, *right.offsets, axis, group)});
}

}  // namespace vitrify::cpu

#include <numeric>

#include "base/checked.h"
#include "cuda/schedule/tiles.h"
#include "cuda/select/packing.h"
#include "cuda/select/products.h"
#include "graph/build.h"
#include "graph/views.h"
#include "passes/bit_planes.h"
#include "passes/encoders.h"

namespace vitrify::cuda {
namespace {

using enum ElementOp;
using enum MatrixInstruction::Kind;
using build::map;
using build::with_number;

bool is_symmetric(const Encoded& encoded) { return encoded.zero == 0 && !encoded.offsets; }

/// A matrix of weights, as codes if it has them.
std::optional<Encoded> as_codes(Graph& graph, Value right) {
  if (graph.dtype(right) != DType::F32) return std::nullopt;
  const Value stored = as_stored(graph, right);
  if (graph.dtype(stored) != DType::I8) return as_encoded(graph, right);
  return Encoded{Format::Int8, stored,
                 build::full(graph, graph.shape(right), Scalar::real(DType::F32, 1))};
}

/// The bytes that hardware takes for float32s which fp8 holds exactly.
Value fp8_codes(Graph& graph, Value numbers) {
  const FormatInfo& format = info(Format::Fp8);
  const Value half =
      build::cast(graph, with_number(graph, Mul, numbers, 1 / format.unit()), DType::F16);
  const Value bits = build::cast(graph, build::bit_cast(graph, half, DType::I16), DType::I32);
  const auto field = [&](int shift, int mask) {
    return with_number(graph, And, with_number(graph, ShiftRight, bits, shift), mask);
  };
  return build::cast(graph, map(graph, Or, {field(format.shift_in_half(), 0x7f), field(8, 0x80)}),
                     DType::U8);
}

class Multiplier {
 public:
  Multiplier(Selection& selection, Graph& graph, const MatmulUse& use)
      : selection_(selection), target_(selection.target()), graph_(graph), use_(use) {}

  Value run(Value left, Value right) {
    if (graph_.dtype(left) == DType::I32) {
      const Values bytes{as_stored(graph_, left), as_stored(graph_, right)};
      const std::optional<Element> element = integer_element(graph_, {Format::Int8, bytes[0], {}});
      if (element && graph_.dtype(bytes[1]) == DType::I8)
        return tiled({element}, bytes[0], bytes[1]);
    }
    const bool is_layer = selection_.is_from_weights(graph_, right) &&
                          std::ranges::all_of(graph_.shape(right), &Extent::is_constant);
    const std::optional<Encoded> weights = is_layer ? as_codes(graph_, right) : std::nullopt;
    if (!weights) {
      const Values sides = as_multiplied(graph_, {left, right});
      const std::optional<Value> half_left = in_half(left);
      const Value stored = as_stored(graph_, right);
      if (is_layer && half_left && graph_.dtype(stored) == graph_.dtype(*half_left) &&
          graph_[stored].is<op::Spread>()) {
        return tiled({element_of(graph_.dtype(stored))}, *half_left, stored);
      }
      return tiled({element_of(graph_.dtype(sides[0]), use_.allows_tf32)}, sides[0], sides[1]);
    }
    if (graph_.rank(right) == 2 && graph_.dtype(weights->codes) == info(weights->format).dtype) {
      if (const auto result = on_integers(left, *weights)) return *result;
      if (const auto result = on_fp8(left, *weights)) return *result;
      if (const auto half_left = in_half(left)) {
        if (const auto result = decoding_in_registers(*half_left, *weights)) return *result;
      }
    }
    return decoding_first(left, *weights);
  }

 private:
  std::optional<Value> in_half(Value left) const {
    if (graph_.dtype(left) != DType::F32) return std::nullopt;
    for (const DType half : {use_.half.value_or(DType::F16), DType::F16, DType::BF16}) {
      if (const std::optional<Value> exact = narrowed(graph_, left, half)) return exact;
    }
    return use_.half ? std::optional(build::cast(graph_, left, *use_.half)) : std::nullopt;
  }

  bool has_column_scales(const Encoded& weights) const {
    return is_symmetric(weights) && group_along(graph_, weights, 0) == 0;
  }

  /// By scales that do not change along `axis`, the depth.
  Value scaled(Value sums, Value scales, int axis) const {
    const Value own = one_per_group(graph_, scales, axis, 0);
    sums = build::cast(graph_, sums, DType::F32);
    return uniform_value(graph_, own) == Scalar::real(DType::F32, 1)
               ? sums
               : map(graph_, Mul, {sums, own});
  }

  std::optional<Value> on_integers(Value left, const Encoded& weights) {
    const std::optional<Encoded> rows = as_encoded(graph_, left);
    const std::optional<Element> element = rows ? integer_element(graph_, *rows) : std::nullopt;
    const int64_t depth = graph_.shape(weights.codes)[0].constant_term();
    if (!element || weights.format != Format::Int8 || !has_column_scales(weights) ||
        depth > most_integer_depth) {
      return std::nullopt;
    }
    const int64_t group = group_along(graph_, *rows, 1);
    if (group == 0) {
      return scaled(scaled(tiled({element}, rows->codes, weights.codes), rows->scales, 1),
                    weights.scales, 0);
    }
    if (depth % group != 0 || group % 4 != 0) return std::nullopt;
    // Each group is filled up to whole slices.
    Matmul how{element};
    const bool is_sparse = can_skip_zeros(how, weights.codes);
    how.scale_group =
        checked::round_up(group, (is_sparse ? Matmul::packed_slice_chunks : 4) * chunk_bytes);
    const auto filled = [&](Value side, int axis, int64_t shrink) {
      side = build::cut(graph_, side, axis, group / shrink);
      return build::merge(
          graph_, build::pad_to_multiple(graph_, side, axis + 1, how.scale_group / shrink), axis);
    };
    const Values halves = graph_[weights.codes].operands;
    const Value right =
        is_sparse ? graph_.add(op::Spread{}, {filled(halves[0], 0, 2), filled(halves[1], 0, 2)})
                  : filled(weights.codes, 0, 1);
    const Value scales = build::broadcast(graph_, one_per_group(graph_, rows->scales, 1, group),
                                          {graph_.shape(left)[0], depth / group});
    return scaled(tiled(how, filled(rows->codes, 1, 1), right, transposed(graph_, scales)),
                  weights.scales, 0);
  }

  std::optional<Value> on_fp8(Value left, const Encoded& weights) {
    const std::optional<passes::Rounded> rows = passes::as_rounded(graph_, Format::Fp8, left);
    if (!rows || weights.format != Format::Fp8 || !has_column_scales(weights) ||
        group_along(graph_, rows->scales, 1) != 0) {
      return std::nullopt;
    }
    const bool is_native = find_instruction(target_, Warp, Element::E4M3) ||
                           find_instruction(target_, WarpGroup, Element::E4M3);
    const Value sums = is_native
                           ? tiled({Element::E4M3}, fp8_codes(graph_, rows->numbers), weights.codes)
                           : tiled({Element::F16, Format::Fp8},
                                   build::cast(graph_, rows->numbers, DType::F16), weights.codes);
    return scaled(scaled(sums, rows->scales, 1), weights.scales, 0);
  }

  std::optional<Value> decoding_in_registers(Value left, const Encoded& weights) {
    const DType half = graph_.dtype(left);
    Matmul how{element_of(half), weights.format, weights.zero};
    if (has_column_scales(weights))
      return scaled(tiled(how, left, weights.codes), weights.scales, 0);
    const int64_t slice = slice_depth(left);
    const int64_t group = group_along(graph_, weights, 0);
    how.factor_group =
        group > 0 ? group : checked::round_up(graph_.shape(left)[1].constant_term(), slice);
    if (weights.format != Format::Int4 || weights.zero < 0 || weights.zero > 16 ||
        (how.factor_group % slice != 0 && how.factor_group != slice / 2)) {
      return std::nullopt;
    }
    return tiled(how, left, weights.codes,
                 pack_factors(graph_, weights, how.factor_group, half, slice));
  }

  /// Only the codes are kept. Each call decodes them: as it sums them, or else into a temporary.
  Value decoding_first(Value left, Encoded weights) {
    const int bits = graph_.dtype(weights.codes) == DType::U8 ? info(weights.format).bits : 8;
    Value codes = transposed(graph_, weights.codes);
    const Shape shape = graph_.shape(codes);
    if (bits < 8) codes = passes::pack_planes(graph_, codes, bits);
    codes = graph_.add(op::Materialize{.is_final = true}, {codes});
    if (bits < 8) codes = passes::unpack_planes(graph_, codes, bits, shape);
    weights.codes = codes;
    weights.scales = transposed(graph_, weights.scales);
    if (weights.offsets) weights.offsets = transposed(graph_, *weights.offsets);
    const Value rows = build::decode(graph_, weights);
    if (graph_.shape(left).end()[-2] == 1) {
      const Value terms = map(graph_, Mul, {left, rows});
      return transposed(graph_, build::reduce(graph_, Add, terms, {graph_.rank(terms) - 1}));
    }
    left = use_.half ? in_half(left).value() : left;
    const Value right = transposed(graph_, build::cast(graph_, rows, graph_.dtype(left)));
    return tiled({element_of(graph_.dtype(left), use_.allows_tf32)}, left, right);
  }

  int64_t slice_depth(Value left) const {
    return int64_t{Matmul::packed_slice_chunks} * chunk_length(graph_.dtype(left));
  }

  bool can_skip_zeros(const Matmul& how, Value right) const {
    return how.element && graph_.rank(right) == 2 && graph_[right].is<op::Spread>() &&
           selection_.is_from_weights(graph_, right) &&
           how.codes.value_or(Format::Int8) == Format::Int8 &&
           find_instruction(target_, Sparse, *how.element) != nullptr;
  }

  /// `right` is [batch..., K, N]. `last` is the operand of factors or of scales, if there is one.
  Value tiled(Matmul how, Value left, Value right, std::optional<Value> last = std::nullopt) {
    how.is_sparse = can_skip_zeros(how, right);
    const int64_t slice = slice_depth(left);
    Values operands{selection_.as_matrix(graph_, left)};
    if (how.is_sparse) {
      const Values halves = graph_[right].operands;
      const auto [kept, places] = in_order(graph_, halves[0], halves[1]);
      operands.insert(operands.end(),
                      {pack_rows(graph_, how, kept, slice), pack_places(graph_, places, slice)});
    } else {
      operands.push_back(how.codes ? pack_rows(graph_, how, right, slice)
                                   : selection_.as_matrix(graph_, transposed(graph_, right)));
    }
    if (last) operands.push_back(*last);

    const Shape shape = graph_.shape(operands[0]);
    const Extent columns = graph_.shape(right).back();
    const Extent batch = product(std::span(shape).first(shape.size() - 2));
    if (product(shape).is_constant() && columns.is_constant()) {
      const int64_t step =
          std::lcm(slice, std::max({how.factor_group, how.scale_group, int64_t{1}}));
      const ProductShape whole{batch.constant_term(),   shape.end()[-2].constant_term(),
                               columns.constant_term(), shape.back().constant_term(),
                               graph_.dtype(left),      true};
      if (const int64_t parts = choose_parts(target_, how, whole, step); parts > 1)
        return in_parts(how, operands, parts);
    }
    if (use_.is_gated && shape.size() == 2 && divide_exactly(columns, 16))
      return in_pairs(how, operands);
    return graph_.add(operation(how), operands);
  }

  Value with_pieces_first(Value value, int axis, int64_t pieces) const {
    const int64_t length = graph_.shape(value)[axis].constant_term() / pieces;
    return build::move_axis(graph_, build::cut(graph_, value, axis, length), axis, 0);
  }

  Value in_parts(const Matmul& how, Values operands, int64_t parts) const {
    for (int i = 0; Value & operand : operands) {
      operand = with_pieces_first(operand, graph_.rank(operand) - (i++ < 2 ? 1 : 2), parts);
    }
    return add_parts(graph_, graph_.add(operation(how), operands));
  }

  Value in_pairs(Matmul how, Values operands) const {
    how.is_gated = true;
    for (size_t i = 0; i < operands.size(); ++i) {
      Shape shape = graph_.shape(operands[i]);
      shape.insert(shape.begin(), 2);
      const bool is_left = i == 0 || (how.scale_group > 0 && i + 1 == operands.size());
      operands[i] = is_left ? build::broadcast(graph_, operands[i], shape)
                            : with_pieces_first(operands[i], i == 1 ? 0 : 1, 2);
    }
    return build::merge(graph_,
                        build::move_axis(graph_, graph_.add(operation(how), operands), 0, 1), 1);
  }

  Selection& selection_;
  const Target& target_;
  Graph& graph_;
  const MatmulUse& use_;
};

}  // namespace

std::optional<Element> integer_element(const Graph& graph, const Encoded& encoded) {
  const DType dtype = graph.dtype(encoded.codes);
  if (!info(encoded.format).is_integer() || !is_symmetric(encoded)) return std::nullopt;
  if (dtype == DType::I8) return Element::S8;
  return dtype == DType::U8 ? std::optional(Element::U8) : std::nullopt;
}

Value multiply(Selection& selection, Graph& graph, Value left, Value right, const MatmulUse& use) {
  return Multiplier(selection, graph, use).run(left, right);
}

}  // namespace vitrify::cuda

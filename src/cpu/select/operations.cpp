#include "cpu/select/operations.h"

#include "cpu/select/winograd.h"
#include "fusion/lower.h"
#include "fusion/product.h"
#include "kernel/loops.h"

namespace vitrify::cpu {
namespace {

using fusion::KernelBuilder;
using Types = std::vector<Type>;

/// Beyond the axes of its result, a product has a variable for each of these.
enum Variable : uint8_t { Depth, Key, Panels, Tiles, Patch, Position, Source };
static_assert(Source + 3 <= KernelBuilder::spare_variables);

class PanelMatmulDefinition final : public fusion::ProductOf<PanelMatmul> {
 public:
  using ProductOf::ProductOf;

  std::string print_attributes() const override {
    return fmt::format("{}, {{{}}}, {}, tiles of {}{}", columns.to_string(), to_string(packing),
                       in_groups, tile_rows, is_indirect ? ", indirect" : "");
  }

  Type infer_type(Graph& graph, const Types& in) const override {
    const size_t count = matrices() + (is_indirect ? 1 : 0);
    require(in.size() == count, "{} operands were expected", count);
    const Shape& panels = in[1].shape;
    require(in[0].rank() >= 2 && in[1].rank() == in[0].rank() + 1, "the ranks do not match");
    require(!packing.dot || packing.dot == in[0].dtype, "the left side does not suit the dot");
    Type result{packing.sum_dtype(in[0].dtype), in[0].shape};
    const auto same = [&](const Extent& a, const Extent& b) {
      graph.require_equal(a, b, "matching sizes");
    };
    same(result.shape.back() * packing.step_rows(), panels.end()[-2] * packing.step_depth());
    same(ceil_div(columns, panels.back()), panels.end()[-3]);
    const Shape& batch = is_indirect ? in.back().shape : panels;
    for (int axis = 0; axis < result.rank() - 2; ++axis) same(result.shape[axis], batch.at(axis));
    result.shape.back() = columns;
    return result;
  }

  bool can_read(size_t operand, const Type& type, const Extent& offset) const override {
    return operand > 0 || fusion::has_independent_rows(type, offset);
  }
  size_t matrices() const override { return packing.has_side() ? 3 : 2; }
  /// The last batch axis counts groups of the depth, whose own results a tile cannot store.
  bool can_reduce(const op::Reduce& reduce, int rank, bool shares_terms) const override {
    return in_groups && !shares_terms && reduce.function == ElementOp::Add &&
           reduce.axes == Axes{rank - 3};
  }

  void lower(KernelBuilder& builder) const override {
    const int rank = builder.rank();
    const Shape& packed = builder.operand(1).type.shape;
    const Extent& rows = builder.domain()[rank - 2];
    builder.add_parallel_loops(rank - 2);
    builder.add_loop(rank + Tiles, ceil_div(rows, tile_rows), role::tiles);
    const Extent panel = builder.add_loop(rank + Panels, packed[rank - 2], role::panels);
    const Extent row = builder.add_loop(rank - 2, rows, Role::Row);
    builder.add_loop(rank - 1, builder.domain().back(), Role::Column);
    builder.add_reduced_loops();
    const Extent step = builder.add_loop(
        rank + Depth, floor_div(packed[rank - 1], packing.step_rows()), Role::Depth);
    const Extent depth = step * packing.step_depth();
    builder.add_operand(builder.in_batch({row, depth}));
    Shape place = builder.in_batch({panel, step * packing.step_rows(), 0});
    if (is_indirect) {
      place[0] = builder.bind(builder.compute(builder.operands() - 1, {place[0]}), packed[0]);
    }
    builder.add_operand(place);
    if (packing.has_side()) {
      place.end()[-2] = packing.sparse ? step : floor_div(depth, packing.group) * 2;
      builder.add_operand(place);
    }
    reshape_loops(builder.kernel());
  }
};

/// Makes the padded images the first operand.
void add_source(KernelBuilder& builder, const Extent& channel) {
  const Shape& images = builder.operand(0).type.shape;
  Shape index;
  for (int axis = 0; axis < 3; ++axis) {
    index.push_back(builder.add_loop(builder.rank() + Source + axis, images[axis], role::source));
  }
  index.push_back(channel);
  builder.add_operand(index);
}

/// Its operands are materialized, and its results are row-major.
template <typename Attributes>
class OnDenseOperands : public fusion::ProductOf<Attributes> {
 public:
  using fusion::ProductOf<Attributes>::ProductOf;

  bool can_read(size_t /*operand*/, const Type& /*type*/, const Extent& /*offset*/) const override {
    return true;
  }
  bool follows_left_side() const override { return false; }
};

class DotAttentionDefinition final : public OnDenseOperands<DotAttention> {
 public:
  using OnDenseOperands::OnDenseOperands;

  std::string print_attributes() const override {
    return fmt::format("{}, {}, {}, {}, {} keys, {} columns", attention.scale.to_string(),
                       attention.causal, attention.zeros_if_blind, attention.bias_hides,
                       keys.to_string(), columns.to_string());
  }

  Type infer_type(Graph& graph, const Types& in) const override {
    require(in.size() >= 3 && in[0].rank() >= 2, "three matrices were expected");
    graph.require_equal(in[0].shape.back(), in[1].shape.back(), "matching sizes");
    Type result{DType::F32, in[0].shape};
    result.shape.back() = columns;
    return result;
  }

  void lower(KernelBuilder& builder) const override {
    const int rank = builder.rank();
    builder.add_parallel_loops(rank - 2);
    const Extent query = builder.add_loop(rank - 2, builder.domain()[rank - 2], Role::Row);
    const Extent column = builder.add_loop(rank - 1, columns, Role::Column);
    const Extent key = builder.add_loop(rank + Key, keys, Role::Key);
    const Extent depth =
        builder.add_loop(rank + Depth, builder.operand(0).type.shape.back(), Role::Depth);
    builder.add_operand(builder.in_batch({query, depth}));
    builder.add_operand(builder.in_batch({key, depth}));
    builder.add_operand(builder.in_batch({column, key}));

    const bool has_codes = is_integer(builder.operand(0).type.dtype);
    const int first = builder.operands() - (has_codes ? 3 : 0);
    const Shape index = builder.in_batch({query, key});
    builder.lower_scores(attention, first == 4, index, [&](int score) {
      for (int i = first; i < builder.operands(); ++i) {
        score = builder.apply(i == first ? ElementOp::Sub : ElementOp::Mul, score,
                              builder.compute(i, index));
      }
      return score;
    });
  }
};

class WinogradInputDefinition final : public OnDenseOperands<WinogradInput> {
 public:
  using OnDenseOperands::OnDenseOperands;

  std::string print_attributes() const override {
    return fmt::format("{}, {}", form, stride.to_string());
  }

  Type infer_type(Graph& /*graph*/, const Types& in) const override {
    require(in.size() == 1 && in[0].rank() == 4, "the input must be a batch of images");
    return {in[0].dtype, {winograd_form(form).positions(), stride}};
  }

  void lower(KernelBuilder& builder) const override {
    const int step = winograd_form(form).step;
    const Shape& images = builder.operand(0).type.shape;
    builder.add_loop(builder.rank() + Patch,
                     images[0] * ceil_div(images[1] - 2, step) * ceil_div(images[2] - 2, step),
                     role::patch);
    add_source(builder, builder.add_loop(builder.rank() + Depth, images[3], Role::Depth));
    builder.kernel().stores[0].access.offset = 0;
  }
};

class WinogradDefinition final : public OnDenseOperands<Winograd> {
 public:
  using OnDenseOperands::OnDenseOperands;

  std::string print_attributes() const override {
    return fmt::format("{}, {}, {}, tiles of {}", form, keeps_taps, to_string(shape), tile_rows);
  }

  Type infer_type(Graph& graph, const Types& in) const override {
    require(in.size() == (is_transformed ? 3U : 2U), "the operands do not match");
    require(shape.size() == 4 && in[0].rank() == 4 && in[1].rank() == 4, "the ranks do not match");
    graph.require_equal(ceil_div(shape[3], in[1].shape[3]), in[1].shape[0], "matching sizes");
    return {in[0].dtype, shape};
  }

  void lower(KernelBuilder& builder) const override {
    const int rank = builder.rank();
    const int patch = winograd_form(form).patch;
    const Shape& packed = builder.operand(1).type.shape;
    const Extent patches = shape[0] * ceil_div(shape[1], patch) * ceil_div(shape[2], patch);
    builder.add_loop(rank + Tiles, ceil_div(patches, tile_rows), role::tiles);
    const Extent panel = builder.add_loop(rank + Panels, packed[0], role::panels);
    const Extent position =
        builder.add_loop(rank + Position, winograd_form(form).positions(), role::position);
    builder.add_loop(rank + Patch, patches, role::patch);
    for (int axis = 0; axis < 3; ++axis) builder.add_loop(axis, shape[axis], Role::Row);
    builder.add_loop(3, shape[3], Role::Column);
    const Extent channel = builder.add_loop(rank + Depth, packed[keeps_taps ? 1 : 2], Role::Depth);
    add_source(builder, channel);
    builder.add_operand(keeps_taps ? Shape{panel, channel, 0, 0}
                                   : Shape{panel, position, channel, 0});
    if (is_transformed) builder.add_operand({0, 0});
  }
};

}  // namespace

AttentionPadding attention_padding(const Packing& packing) {
  if (packing.unit != Unit::Tiles) return {1, packing.step_depth()};
  return {amx_rows, amx_depth_bytes / size_in_bytes(packing.dot.value())};
}

op::Target operation(PanelMatmul attributes) {
  return fusion::define<PanelMatmulDefinition>(std::move(attributes));
}
op::Target operation(DotAttention attributes) {
  return fusion::define<DotAttentionDefinition>(std::move(attributes));
}
op::Target operation(WinogradInput attributes) {
  return fusion::define<WinogradInputDefinition>(std::move(attributes));
}
op::Target operation(Winograd attributes) {
  return fusion::define<WinogradDefinition>(std::move(attributes));
}

}  // namespace vitrify::cpu

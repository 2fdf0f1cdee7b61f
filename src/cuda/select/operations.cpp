#include "cuda/select/operations.h"

#include "cuda/arch.h"
#include "fusion/layout.h"
#include "fusion/lower.h"
#include "fusion/product.h"
#include "graph/build.h"
#include "graph/views.h"

namespace vitrify::cuda {
namespace {

using fusion::KernelBuilder;
using Types = std::vector<Type>;

template <typename Attributes>
class OnChunks : public fusion::ProductOf<Attributes> {
 public:
  using fusion::ProductOf<Attributes>::ProductOf;

  bool can_read(size_t /*operand*/, const Type& type, const Extent& offset) const override {
    return lies_in_chunks(type, offset);
  }

 protected:
  void check(const Types& in, size_t matrices) const {
    require(in.size() >= matrices, "{} operands were expected", matrices);
    for (const Type& type : std::span(in).first(matrices)) {
      require(divide_exactly(type.shape.back(), chunk_length(type.dtype)).has_value(),
              "a row must be whole chunks");
    }
  }
};

std::string_view print(std::optional<Element> element) {
  return element ? name(*element) : "exact";
}

std::string print(const op::Convolution& geometry) {
  const auto list = [](const Integers& numbers) {
    return to_string(Shape(numbers.begin(), numbers.end()));
  };
  return fmt::format("strides {}, dilations {}, padding {}", list(geometry.strides),
                     list(geometry.dilations), list(geometry.before));
}

std::string print(const op::Attention& attention) {
  return fmt::format("{}, {}, {}, {}", attention.scale.to_string(), attention.causal,
                     attention.zeros_if_blind, attention.bias_hides);
}

class MatmulDefinition final : public OnChunks<Matmul> {
 public:
  using OnChunks::OnChunks;

  std::string print_attributes() const override {
    std::string text(print(element));
    if (codes) text += fmt::format(", {} codes from {}", info(*codes).name, zero);
    if (is_sparse) text += ", sparse";
    if (factor_group > 0) text += fmt::format(", factors for each {}", factor_group);
    if (scale_group > 0) text += fmt::format(", scales for each {}", scale_group);
    return is_gated ? text + ", gated" : text;
  }

  Type infer_type(Graph& /*graph*/, const Types& in) const override {
    check(in, in_chunks());
    Type result{scale_group > 0 ? DType::F32 : sum_dtype(in[0].dtype, element), in[0].shape};
    result.shape.back() = in[1].shape.end()[-2];
    return result;
  }

  size_t matrices() const override { return in_chunks() + (scale_group > 0 ? 1 : 0); }
  bool can_read(size_t operand, const Type& type, const Extent& offset) const override {
    return operand >= in_chunks() || lies_in_chunks(type, offset);
  }
  bool can_reduce(const op::Reduce& reduce, int /*rank*/, bool /*shares_terms*/) const override {
    return is_gated && reduce.axes == Axes{0};
  }

  void lower(KernelBuilder& builder) const override {
    const int rank = builder.rank();
    const Type& left = builder.operand(0).type;
    builder.add_parallel_loops(rank - 2);
    builder.add_reduced_loops();
    const Extent row = builder.add_loop(rank - 2, builder.domain()[rank - 2], Role::Row);
    const Extent column = builder.add_loop(rank - 1, builder.domain().back(), Role::Column);
    const Extent k = builder.add_loop(rank, left.shape.back(), Role::Depth);
    const int64_t slice = int64_t{packed_slice_chunks} * chunk_length(left.dtype);
    builder.add_operand(builder.in_batch({row, k}));
    builder.add_operand(
        builder.in_batch({column, is_packed() ? floor_div(k, slice) * stored_length(slice) : k}));
    if (is_sparse) builder.add_operand(builder.in_batch({floor_div(k, places_group), column}));
    if (factor_group > 0)
      builder.add_operand(builder.in_batch({floor_div(k, factor_group), column}));
    if (scale_group > 0) builder.add_operand(builder.in_batch({floor_div(k, scale_group), row}));
  }

 private:
  size_t in_chunks() const { return 2 + (is_sparse ? 1 : 0) + (factor_group > 0 ? 1 : 0); }
};

class ConvolutionDefinition final : public OnChunks<Convolution> {
 public:
  using OnChunks::OnChunks;

  std::string print_attributes() const override {
    return fmt::format("taps {}, positions {}, {}, {}, {} parts{}", to_string(taps),
                       to_string(positions), print(geometry), print(element), parts,
                       upsamples ? ", upsamples" : "");
  }

  Type infer_type(Graph& /*graph*/, const Types& in) const override {
    check(in, 2);
    const Shape& filters = in[1].shape;
    return {sum_dtype(in[0].dtype, element),
            {parts, in[0].shape[0] * product(positions) * (upsamples ? 4 : 1), filters.end()[-3],
             filters.end()[-2]}};
  }

  /// A position in the padding lies outside its axis, where only a plain stride still holds.
  bool can_read(size_t operand, const Type& type, const Extent& offset) const override {
    for (int axis = 1; operand == 0 && axis <= std::ssize(taps); ++axis) {
      if (!stride_along(offset, axis)) return false;
    }
    return lies_in_chunks(type, offset);
  }
  bool follows_left_side() const override { return false; }

  void lower(KernelBuilder& builder) const override {
    const Shape& images = builder.operand(0).type.shape;
    const Extent depth = floor_div(builder.operand(1).type.shape.back(), parts);
    const Extent part = builder.add_loop(0, parts, Role::Parallel);
    const Extent group = builder.add_loop(2, builder.domain()[2], Role::Parallel);
    Shape phases(taps.size(), 0);
    for (int i = 0; upsamples && i < 2; ++i) phases[i] = builder.add_loop(6 + i, 2, Role::Parallel);
    Extent row = builder.add_loop(4, images[0] * product(positions), Role::Row);
    const Extent column = builder.add_loop(3, builder.domain()[3], Role::Column);
    const Extent k = part * depth + builder.add_loop(5, depth, Role::Depth);

    const Extent width = positions.back();
    const Extent pixel =
        upsamples
            ? ((floor_div(row, width) * 2 + phases[0]) * width + mod(row, width)) * 2 + phases[1]
            : row;
    builder.kernel().for_each_index([&](Extent& index) { index = index.substitute(1, pixel); });

    Windows own{images, {}, Shape(images.size()), Shape(images.size())};
    own.corner.end()[-2] = group;
    own.corner.back() = mod(k, images.back());
    Extent tap = floor_div(k, images.back());
    for (size_t i = taps.size(); i-- > 0;) {
      own.corner[i + 1] = mod(row, positions[i]) * geometry.strides[i] - geometry.before[i];
      own.within[i + 1] = phases[i] + mod(tap, taps[i]) * geometry.dilations[i];
      row = floor_div(row, positions[i]);
      tap = floor_div(tap, taps[i]);
      if (geometry.before[i] > 0 || geometry.after[i] > 0) {
        builder.kernel().guards.push_back({own.corner[i + 1] + own.within[i + 1], images[i + 1]});
      }
    }
    own.corner[0] = row;
    Shape index;
    for (int axis = 0; axis < std::ssize(images); ++axis) {
      index.push_back(own.corner[axis] + own.within[axis]);
      if (const auto stride = stride_along(builder.offset_of(0), axis))
        own.strides.push_back(*stride);
    }
    if (own.strides.size() == images.size()) {
      Convolution lowered = *this;
      lowered.windows = std::move(own);
      builder.kernel().form = operation(std::move(lowered));
    }
    builder.add_operand(index);
    builder.add_operand(upsamples ? Shape{phases[0] * 2 + phases[1], group, column, k}
                                  : Shape{group, column, k});
  }
};

class AttentionDefinition final : public OnChunks<Attention> {
 public:
  using OnChunks::OnChunks;

  std::string print_attributes() const override {
    return print(attention) + (splits_keys ? ", splits keys" : "");
  }

  Type infer_type(Graph& /*graph*/, const Types& in) const override {
    check(in, 3);
    Type result{DType::F32, in[0].shape};
    result.shape.back() = in[2].shape.back() + (splits_keys ? statistics : 0);
    return result;
  }

  bool follows_left_side() const override { return !splits_keys; }

  void lower(KernelBuilder& builder) const override {
    if (!splits_keys) return builder.lower_attention(attention);
    const int rank = builder.rank();
    const Shape& keys = builder.operand(1).type.shape;
    const Extent parts = builder.domain()[0];
    const Extent length = ceil_div(keys[rank - 2], parts);
    builder.add_parallel_loops(rank - 2);
    const Extent query = builder.add_loop(rank - 2, builder.domain()[rank - 2], Role::Row);
    const Extent column = builder.add_loop(rank - 1, builder.domain().back(), Role::Column);
    const Extent key =
        Extent::variable(0, parts) * length + builder.add_loop(rank + 1, length, Role::Key);
    const Extent depth = builder.add_loop(rank, keys.back(), Role::Depth);
    builder.kernel().guards.push_back({key, keys[rank - 2]});
    builder.add_operand(builder.in_batch({query, depth}));
    builder.add_operand(builder.in_batch({key, depth}));
    builder.add_operand(builder.in_batch({key, column}));
    builder.lower_scores(attention, builder.operands() == 4, builder.in_batch({query, key}),
                         std::identity());
  }
};

class LibraryDefinition final : public fusion::ProductOf<LibraryProduct> {
 public:
  using ProductOf::ProductOf;

  std::string print_attributes() const override {
    if (attention) return fmt::format("{}, {}", function, print(*attention));
    if (geometry.strides.empty()) return function;
    return fmt::format("{}, {}, {} groups", function, print(geometry), geometry.groups);
  }
  Type infer_type(Graph& /*graph*/, const Types& /*in*/) const override { return types.back(); }

  size_t matrices() const override { return types.size() - 1; }
  bool is_foreign() const override { return true; }
  bool follows_left_side() const override { return attention.has_value(); }

  /// The library would make its own copy of any other, in every call.
  bool can_read(size_t /*operand*/, const Type& type, const Extent& offset) const override {
    if (!geometry.strides.empty()) {
      return !(offset - fusion::dense_offset(type.shape, build::all_axes(type.rank())))
                  .has_variables();
    }
    bool has_unit_stride = type.shape.back() == 1;
    for (int axis = 0; axis < type.rank(); ++axis) {
      const std::optional<Extent> stride = stride_along(offset, axis);
      if (!stride || stride->range().low < 0) return false;
      has_unit_stride |= *stride == 1 && axis >= type.rank() - (attention ? 1 : 2);
    }
    return has_unit_stride;
  }

  /// An operand's offset is over its own axes.
  void lower(KernelBuilder& builder) const override {
    builder.add_parallel_loops(builder.rank());
    for (int i = 0; i < builder.operands(); ++i) builder.add_operand(generic_index(types[i].shape));
  }
};

}  // namespace

op::Target operation(Matmul attributes) { return fusion::define<MatmulDefinition>(attributes); }
op::Target operation(Convolution attributes) {
  return fusion::define<ConvolutionDefinition>(std::move(attributes));
}
op::Target operation(Attention attributes) {
  return fusion::define<AttentionDefinition>(attributes);
}
op::Target operation(LibraryProduct attributes) {
  return fusion::define<LibraryDefinition>(std::move(attributes));
}

DType sum_dtype(DType operand, std::optional<Element> element) {
  if (!element) return sum_dtype(operand);
  return element == Element::S8 || element == Element::U8 ? DType::I32 : DType::F32;
}

bool lies_in_chunks(const Type& type, const Extent& offset) {
  const int length = chunk_length(type.dtype);
  const int last = type.rank() - 1;
  const Extent chunk = Extent::variable(last + 1, floor_div(type.shape[last], length));
  const Extent within = Extent::variable(last + 2, length);
  const Extent start = offset.substitute(last, chunk * length + within) - within;
  return !start.depends_on(last + 2) && divide_exactly(start, length);
}

}  // namespace vitrify::cuda

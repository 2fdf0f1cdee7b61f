#include "cuda/select/operations.h"

#include "cuda/arch.h"
#include "fusion/lower.h"
#include "fusion/product.h"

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
      require(type.dtype == in[0].dtype, "the dtypes do not match");
      require(divide_exactly(type.shape.back(), chunk_length(type.dtype)).has_value(),
              "a row must be whole chunks");
    }
  }
};

class MatmulDefinition final : public OnChunks<Matmul> {
 public:
  using OnChunks::OnChunks;

  std::string print_attributes() const override { return tf32 ? "tf32" : "exact"; }

  Type infer_type(Graph& /*graph*/, const Types& in) const override {
    check(in, 2);
    Type result{sum_dtype(in[0].dtype), in[0].shape};
    result.shape.back() = in[1].shape.end()[-2];
    return result;
  }

  void lower(KernelBuilder& builder) const override {
    const int rank = builder.rank();
    builder.add_parallel_loops(rank - 2);
    const Extent row = builder.add_loop(rank - 2, builder.domain()[rank - 2], Role::Row);
    const Extent column = builder.add_loop(rank - 1, builder.domain().back(), Role::Column);
    const Extent k = builder.add_loop(rank, builder.operand(0).type.shape.back(), Role::Depth);
    builder.add_operand(builder.in_batch({row, k}));
    builder.add_operand(builder.in_batch({column, k}));
  }
};

class ConvolutionDefinition final : public OnChunks<Convolution> {
 public:
  using OnChunks::OnChunks;

  std::string print_attributes() const override {
    const auto list = [](const Integers& numbers) {
      return to_string(Shape(numbers.begin(), numbers.end()));
    };
    return fmt::format("taps {}, positions {}, strides {}, dilations {}, padding {}, {}",
                       to_string(taps), to_string(positions), list(geometry.strides),
                       list(geometry.dilations), list(geometry.before), tf32 ? "tf32" : "exact");
  }

  Type infer_type(Graph& /*graph*/, const Types& in) const override {
    check(in, 2);
    return {sum_dtype(in[0].dtype),
            {in[0].shape[0] * product(positions), in[1].shape[0], in[1].shape[1]}};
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
    const Extent group = builder.add_loop(1, builder.domain()[1], Role::Parallel);
    Extent row = builder.add_loop(0, builder.domain()[0], Role::Row);
    const Extent column = builder.add_loop(2, builder.domain()[2], Role::Column);
    const Extent k = builder.add_loop(3, builder.operand(1).type.shape.back(), Role::Depth);
    Shape index(images.size());
    index.end()[-2] = group;
    index.back() = mod(k, images.back());
    Extent tap = floor_div(k, images.back());
    for (size_t i = taps.size(); i-- > 0;) {
      index[i + 1] = mod(row, positions[i]) * geometry.strides[i] +
                     mod(tap, taps[i]) * geometry.dilations[i] - geometry.before[i];
      row = floor_div(row, positions[i]);
      tap = floor_div(tap, taps[i]);
      if (geometry.before[i] > 0 || geometry.after[i] > 0) {
        builder.kernel().guards.push_back({index[i + 1], images[i + 1]});
      }
    }
    index[0] = row;
    builder.add_operand(index);
    builder.add_operand({group, column, k});
  }
};

class AttentionDefinition final : public OnChunks<Attention> {
 public:
  using OnChunks::OnChunks;

  std::string print_attributes() const override {
    return fmt::format("{}, {}, {}, {}", attention.scale.to_string(), attention.causal,
                       attention.zeros_if_blind, attention.bias_hides);
  }

  Type infer_type(Graph& /*graph*/, const Types& in) const override {
    check(in, 3);
    Type result{DType::F32, in[0].shape};
    result.shape.back() = in[2].shape.back();
    return result;
  }

  void lower(KernelBuilder& builder) const override { builder.lower_attention(attention); }
};

}  // namespace

op::Target operation(Matmul attributes) { return fusion::define<MatmulDefinition>(attributes); }
op::Target operation(Convolution attributes) {
  return fusion::define<ConvolutionDefinition>(std::move(attributes));
}
op::Target operation(Attention attributes) {
  return fusion::define<AttentionDefinition>(attributes);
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

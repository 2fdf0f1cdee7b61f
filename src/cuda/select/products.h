#pragma once

#include "cuda/select/matrices.h"
#include "graph/encoded.h"

/// The target's form of each heavy operation. None adds a bias.
namespace vitrify::cuda {

/// What the graph around a matmul says of it.
struct MatmulUse {
  bool allows_tf32 = false;
  /// The 16-bit type in which the model computes there. What has been quantized may be rounded to
  /// it.
  std::optional<DType> half;
  /// Whether the two halves of its columns are then folded into one.
  bool is_gated = false;
};

Value multiply(Selection& selection, Graph& graph, Value left, Value right,
               const MatmulUse& use = {});

/// The result is a view of channels-last memory, and what follows inherits that.
Value convolve(Selection& selection, Graph& graph, const op::Convolution& geometry, Value input,
               Value weights, Shape result);
/// Whether a convolution's input repeats each pixel two by two, and it can work on those of the
/// original, with four ninths of the multiplications.
bool can_fold_upsampling(const Graph& graph, const op::Convolution& geometry, Value input,
                         Value weights);

Value attend(Selection& selection, Graph& graph, const op::Attention& attention, Values operands);

/// Deeper sums of bytes could pass the range of int32.
inline constexpr int64_t most_integer_depth = (int64_t{1} << 31) / (int64_t{255} * 128);

/// That of integer codes with no offset, if they are such.
std::optional<Element> integer_element(const Graph& graph, const Encoded& encoded);

}  // namespace vitrify::cuda

#pragma once

#include "cuda/arch.h"
#include "graph/graph.h"

/// The products that only this target has. They read their operands as those are stored, in whole
/// chunks along the last axis, and give the sums of narrow elements in 32 bits.
namespace vitrify::cuda {

/// [batch..., M, K] times [batch..., N, K].
///
/// A right side that is *packed* holds codes, or half of its elements, as packing.h lays them out.
/// The operands that then follow, [batch..., groups, N] words, are in the order of these members.
struct Matmul {
  static constexpr std::string_view name = "tiled_matmul";
  /// The chunks of the left side that one slice of a packed right side meets.
  static constexpr int packed_slice_chunks = 8;
  /// The depth that a word of places covers.
  static constexpr int places_group = 32;

  std::optional<Element> element;  ///< With none, plain multiply-adds do the work.
  std::optional<Format> codes;     ///< They are decoded in registers.
  int64_t zero = 0;                ///< The code that stands for it.
  bool is_sparse = false;          ///< If so, an operand has the places of what is kept.
  /// If not 0, an operand has a 16-bit scale and offset for each such run of the codes.
  int64_t factor_group = 0;
  /// If not 0, an operand [batch..., groups, M] has a float32 scale for each such run of the left
  /// side, and the result is float32.
  int64_t scale_group = 0;
  /// Whether the batch is a pair with one left side, so that an epilogue may fold it.
  bool is_gated = false;

  bool is_packed() const { return codes || is_sparse; }
  /// The elements in a row of the right side for `depth` of the left.
  int64_t stored_length(int64_t depth) const {
    return depth / (is_sparse ? 2 : 1) * (codes ? info(*codes).bits : 8) / 8;
  }
  auto operator<=>(const Matmul&) const = default;
};

/// An implicit GEMM of [batch, spatial..., groups, C] with [groups, N, taps * C], giving
/// [parts, batch * positions, groups, N]. The padding is never stored: it is read as zeros.
struct Convolution {
  static constexpr std::string_view name = "implicit_gemm";
  op::Convolution geometry;
  Shape taps;
  Shape positions;
  std::optional<Element> element;
  int64_t parts = 1;  ///< Into which the depth is cut.
  /// If so, each position gives two by two *phases* of the result, whose windows start one apart.
  /// The filters have a leading axis for them.
  bool upsamples = false;

  /// How a kernel reads the images, by their axes. Its index is `corner + within`, of which the
  /// first places a window.
  struct Windows {
    Shape sizes;
    Shape strides;
    Shape corner;
    Shape within;
    auto operator<=>(const Windows&) const = default;
  };
  std::optional<Windows> windows;  ///< Only a kernel has them, and only if its strides are plain.
  auto operator<=>(const Convolution&) const = default;
};

/// As `op::Attention`, with a bias in float32.
struct Attention {
  static constexpr std::string_view name = "flash_attention";
  /// The columns that follow a part's sums: their largest score and the total of their weights,
  /// by turns.
  static constexpr int statistics = 8;

  op::Attention attention;
  /// If so, each element of the first axis takes a part of the keys, and is not normalised.
  bool splits_keys = false;
  auto operator<=>(const Attention&) const = default;
};

/// A call of PyTorch's own kernel, on tensors of any strides. The last of `types` is the result's.
struct LibraryProduct {
  static constexpr std::string_view name = "library";

  /// "matmul" takes `Matmul`'s sides and perhaps a bias; "convolution", images and filters with
  /// their channels last; "attention", the operands of `op::Attention`.
  std::string function;
  std::vector<Type> types;
  op::Convolution geometry;
  std::optional<op::Attention> attention;
  Extent multiply_adds;
  auto operator<=>(const LibraryProduct&) const = default;
};

op::Target operation(Matmul attributes);
op::Target operation(Convolution attributes);
op::Target operation(Attention attributes);
op::Target operation(LibraryProduct attributes);

inline DType sum_dtype(DType operand) { return is_half(operand) ? DType::F32 : operand; }
DType sum_dtype(DType operand, std::optional<Element> element);

/// Whether a tensor at `offset` lies in aligned chunks along its last axis.
bool lies_in_chunks(const Type& type, const Extent& offset);

}  // namespace vitrify::cuda

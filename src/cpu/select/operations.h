#pragma once

#include "cpu/packing.h"
#include "graph/graph.h"
#include "kernel/kernel.h"

/// The products that only this target has.
namespace vitrify::cpu {

/// The roles of the loops that only their kernels have.
namespace role {
constexpr Role numbered(int number) { return Role(static_cast<int>(Role::OfTarget) + number); }
/// Counts the register tiles that the rows are dealt into.
inline constexpr Role tiles = numbered(0);
/// Counts packed panels: of columns in a product, of queries in attention.
inline constexpr Role panels = numbered(1);
/// The images, rows and columns of Winograd's padded input.
inline constexpr Role source = numbered(2);
/// Winograd's patches, which are the rows of its products.
inline constexpr Role patch = numbered(3);
inline constexpr Role position = numbered(4);
/// The two loops around a list of stages.
inline constexpr Role image = numbered(5);
inline constexpr Role line = numbered(6);
}  // namespace role

/// [batch..., M, K] times a right side cut into panels, [batch..., panels, K, width], giving the
/// first `columns` columns. The panels may be of a narrower type, and are widened as they are read;
/// or they have fewer rows, and any side panels follow, as `packing` says.
struct PanelMatmul {
  static constexpr std::string_view name = "panel_matmul";
  int tile_rows;
  Extent columns;
  Packing packing;
  /// Whether the last batch axis counts groups of the depth, over which what follows will sum.
  bool in_groups = false;
  /// If not 0, its panels and its register tile have only so many vectors.
  int narrow_vectors = 0;
  /// Whether a last operand chooses, for each position of the one batch axis, among the panels'.
  bool is_indirect = false;
  auto operator<=>(const PanelMatmul&) const = default;
};

/// Attention whose two products use a matrix instruction. Q, K and the transpose of V are dense,
/// and filled up with zeros as `attention_padding` says; any bias follows. If they are codes, so do
/// three more of the scores' shape: one to subtract from a product of codes, and two factors.
struct DotAttention {
  static constexpr std::string_view name = "dot_attention";
  op::Attention attention;
  // Without the padding.
  Extent keys;
  Extent columns;
  auto operator<=>(const DotAttention&) const = default;
};

/// The multiples to which a matrix of `DotAttention` is filled up.
struct AttentionPadding {
  int64_t rows;
  int64_t depth;
};
AttentionPadding attention_padding(const Packing& packing);

/// Winograd's transform of a dense [batch, height, width, channels] that is padded to whole
/// patches: [positions, `stride`], each row of which starts with [patches, channels].
struct WinogradInput {
  static constexpr std::string_view name = "winograd_input";
  int form;
  Extent stride;
  auto operator<=>(const WinogradInput&) const = default;
};

/// A 3 x 3 convolution of such images with transformed weights [panels, positions, channels,
/// width] or, if it `keeps_taps`, with plain ones [panels, channels, taps, width]. If it
/// `is_transformed`, a third operand is what `WinogradInput` made of the images. The result's
/// `shape` is [batch, height, width, filters].
struct Winograd {
  static constexpr std::string_view name = "winograd";
  int tile_rows;
  int form;
  Shape shape;
  bool is_transformed;
  bool keeps_taps;
  auto operator<=>(const Winograd&) const = default;
};

op::Target operation(PanelMatmul attributes);
op::Target operation(DotAttention attributes);
op::Target operation(WinogradInput attributes);
op::Target operation(Winograd attributes);

}  // namespace vitrify::cpu

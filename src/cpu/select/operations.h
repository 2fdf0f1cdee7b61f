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
  auto operator<=>(const PanelMatmul&) const = default;
};

/// Winograd's transform of a dense [batch, height, width, channels] that is padded to whole
/// patches: [positions, `stride`], each row of which starts with [patches, channels].
struct WinogradInput {
  static constexpr std::string_view name = "winograd_input";
  int form;
  Extent stride;
  auto operator<=>(const WinogradInput&) const = default;
};

/// A 3 x 3 convolution of such images with transformed weights [panels, positions, channels,
/// width]. If it `is_transformed`, a third operand is what `WinogradInput` made of the images. The
/// result's `shape` is [batch, height, width, filters].
struct Winograd {
  static constexpr std::string_view name = "winograd";
  int tile_rows;
  int form;
  Shape shape;
  bool is_transformed;
  auto operator<=>(const Winograd&) const = default;
};

op::Target operation(PanelMatmul attributes);
op::Target operation(WinogradInput attributes);
op::Target operation(Winograd attributes);

}  // namespace vitrify::cpu

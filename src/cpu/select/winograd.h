#pragma once

#include <array>
#include <span>

#include "cpu/isa.h"
#include "graph/graph.h"

/// Winograd's minimal filtering, F(m x m, 3 x 3). The result is cut into *patches* of m x m pixels.
/// A patch's input and each filter are transformed to (m + 2)^2 *positions*; each position is one
/// matrix product over the channels; and the products are transformed back.
namespace vitrify::cpu {

/// One way to do it, with its matrices by rows.
struct WinogradForm {
  int patch;
  /// The pixels of the input from one patch to the next. If that is half a patch, the form
  /// convolves the input as if each pixel were doubled in both directions.
  int step;
  std::span<const double> input;   ///< B^T: side x reach.
  std::span<const double> filter;  ///< G: side x 3.
  std::span<const double> output;  ///< A^T: patch x side.
  std::span<const double> taps;    ///< A left inverse of G: 3 x side.

  bool doubles() const { return step < patch; }
  /// The side of a patch's input.
  int reach() const { return step + 2; }
  int side() const { return static_cast<int>(filter.size() / 3); }
  int positions() const { return side() * side(); }
};

std::span<const WinogradForm> winograd_forms();
inline const WinogradForm& winograd_form(int number) { return winograd_forms()[number]; }

/// How one convolution uses a form.
struct WinogradVariant {
  int form;
  /// Whether each task transforms the weights that it needs, and not the preparation. They then
  /// take no more memory than a direct convolution's, and are streamed from it sooner.
  bool keeps_taps = false;
};

/// The most tiles of patches for which a task transforms its weights once. Their sums, at every
/// position, share the L2 cache with a chunk of those weights.
inline constexpr int64_t tiles_per_transform = 11;

/// The elements from one position of a transformed input to the next, if each holds `elements`: an
/// odd number of cache lines, so that a patch's positions do not evict one another.
Extent position_stride(const Extent& elements);

/// Convolves `input`, a dense [batch, height, width, channels] that is padded to whole patches,
/// with 3 x 3 `weights` by `variant`, giving [batch, `height`, `width`, filters].
Value winograd_convolve(Graph& graph, const Target& target, const WinogradVariant& variant,
                        Value input, Value weights, const Extent& height, const Extent& width);

}  // namespace vitrify::cpu

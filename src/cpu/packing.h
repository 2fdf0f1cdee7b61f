#pragma once

#include <optional>
#include <string>

#include "cpu/isa.h"
#include "graph/formats.h"

namespace vitrify::cpu {

/// Fields of `bits` bits in a run of words. Each word is cut into `ways` equal lanes. The fields
/// are dealt to the lanes in turn, and fill a lane from its lowest bit on and from word to word.
struct BitStream {
  DType word;
  int bits;
  int ways = 1;

  int lane_bits() const { return 8 * size_in_bytes(word) / ways; }
  /// The fewest fields that fill whole words.
  int period() const;
  int words_for(int fields) const { return fields / ways * bits / lane_bits(); }
};

/// How the panels of a product hold its right side, and how a register tile multiplies them.
///
/// The tile moves along the depth in *steps*. A step is a number of *slices*, each of which is one
/// instruction's worth of the depth: one element, or the two or four of a dot product.
struct Packing {
  /// In 2:4 sparsity, the kept elements whose positions fill a word.
  static constexpr BitStream positions{DType::I32, 2};
  /// The same word as a mask for each four, with a bit for each element that is kept.
  static constexpr BitStream masks{DType::I32, 4};
  /// The dot product of int16 takes slices `j` and `j + crossing` together, in runs of twice that.
  static constexpr int crossing = 4;

  /// If set, the tile multiplies with the dot product whose left elements have this type. That of
  /// int16 is Winograd's inner product, which halves the multiplications: it sums
  /// (a[j] + b[k]) (a[k] + b[j]), and leaves the caller to subtract a[j] a[k] and b[j] b[k].
  std::optional<DType> dot;
  /// If set, the panels hold codes, which stand for their values in the format's unit.
  std::optional<Format> format;
  /// If not 0, side panels hold a row of scales and a row of offsets for each such run of the
  /// depth.
  int64_t group = 0;
  /// If set, the panels hold two of every four elements. For a dot product, side panels hold their
  /// `positions`. Otherwise the two are in order, and side panels hold `masks`.
  bool sparse = false;
  /// That of the instruction which takes the dot products.
  Unit unit = Unit::Lanes;

  bool has_side() const { return group > 0 || sparse; }
  bool is_crossed() const { return dot == DType::I16; }
  /// The rows of a register tile.
  int tile_rows(const Isa& isa) const;
  /// The type of the sums, given that of the left side.
  DType sum_dtype(DType left) const;
  /// How the panels hold the codes, unless they hold one number in each element.
  std::optional<BitStream> stream() const;

  int slice_depth() const { return dot ? 4 / size_in_bytes(*dot) : 1; }
  /// The elements of the depth in one step. Those of the left side must lie side by side.
  int step_depth() const;
  int step_bytes() const { return step_depth() * size_in_bytes(dot.value()); }
  int slices() const { return step_depth() / slice_depth(); }
  /// How many slices of codes that are not negative, times int8, can be summed in pairs in int16.
  int slices_in_int16() const;
  /// The rows of a panel in one step.
  int step_rows() const;

  auto operator<=>(const Packing&) const = default;
};

/// The panels for the target's best instruction on at most `rows` rows of `dot`, which it must
/// have.
Packing packing_for_dot(const Target& target, DType dot, int64_t rows = INT64_MAX);

/// Empty for plain panels.
std::string to_string(const Packing& packing);

}  // namespace vitrify::cpu

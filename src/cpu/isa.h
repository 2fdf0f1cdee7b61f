#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/buffer.h"
#include "base/dtype.h"

namespace vitrify::cpu {

enum class Architecture : uint8_t { X86, Arm };

/// An instruction set: one row of the table in target.cpp.
struct Isa {
  std::string_view name;  ///< As `VITRIFY_ISA` spells it.
  Architecture architecture;
  std::string_view llvm_cpu;       ///< The oldest processor that has it.
  std::string_view llvm_features;  ///< What is needed beyond that processor's own.
  int vector_bytes;
  int registers;
  bool has_fma;
  /// The register tile: its rows, and the vectors in a row.
  int tile_rows;
  int tile_vectors;
  /// The left elements of its integer dot product, which sums into int32: int16 by int16, or uint8
  /// or int8 by int8.
  std::optional<DType> integer_dot;
  bool has_bfloat16_dot = false;
  /// Whether plain arithmetic stands in for the dot products, so that a row's kernels can run on a
  /// processor that lacks them.
  bool emulates_dots = false;
};

/// All that code generation knows about a processor.
struct Target {
  Isa isa;
  int64_t l1_bytes = 32 << 10;   ///< A core's data cache.
  int64_t l2_bytes = 512 << 10;  ///< A core's share.

  int lanes(DType dtype) const { return isa.vector_bytes / size_in_bytes(dtype); }
  /// Lanes in a loop over any mix of types: float32 fills one register.
  int loop_lanes() const { return lanes(DType::F32); }
  /// The lanes of a register tile. Types narrower than 32 bits do not fill their registers.
  int tile_lanes(DType dtype) const {
    return size_in_bytes(dtype) > 4 ? lanes(dtype) : loop_lanes();
  }
  /// The rows of a register tile. The dot product of int16 holds two slices of each side, and sums
  /// of them, in registers.
  int tile_rows(std::optional<DType> dot) const { return dot == DType::I16 ? 4 : isa.tile_rows; }
  /// Whether the dot product of int8 sums pairs into int16, as x86's does without VNNI.
  bool sums_pairs(std::optional<DType> dot) const {
    return dot == DType::I8 && isa.integer_dot == DType::I16;
  }
  /// The columns of a register tile, and so of a packed panel.
  int panel_width(DType dtype) const { return isa.tile_vectors * tile_lanes(dtype); }
};

/// Every row of the table, each architecture's from least to most capable.
std::span<const Isa> known_isas();

/// Whether this processor and operating system can run `isa`.
bool host_supports(const Isa& isa);

/// This processor, with the best instruction set that it has, up to `VITRIFY_ISA` if that is set.
Target host_target();

}  // namespace vitrify::cpu

#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/buffer.h"
#include "base/dtype.h"

namespace vitrify::cpu {

enum class Architecture : uint8_t { X86, Arm };
/// As far as it decides what an instruction costs.
enum class Vendor : uint8_t { Other, Intel };

/// What one matrix instruction multiplies. Each kind has its microkernel, and all read the same
/// panels.
enum class Unit : uint8_t {
  Lanes,   ///< A row by a column in each lane, over 4 bytes of the depth.
  Blocks,  ///< Two rows by two columns, over 8 bytes.
  Tiles,   ///< 16 rows by 16 columns, over up to 64 bytes, in AMX's own registers.
};

/// A way to multiply narrow elements into sums of 32 bits.
struct MatrixInstruction {
  std::string_view name;
  /// The left elements: int16 by int16, uint8 or int8 by int8, or bfloat16 by bfloat16.
  DType left;
  Unit unit;
  /// That of a large product, over float32's.
  double speed;
};

/// An instruction set: one row of the table in isa.cpp.
struct Isa {
  std::string_view name;  ///< As `VITRIFY_ISA` spells it.
  Architecture architecture;
  std::string_view llvm_cpu;       ///< The oldest processor that has it.
  std::string_view llvm_features;  ///< What LLVM may use beyond that processor's own.
  std::string_view needs;          ///< The features by which a host shows that it has it.
  int vector_bytes;
  int registers;
  bool has_fma;
  /// The register tile: its rows, and the vectors in a row.
  int tile_rows;
  int tile_vectors;
  /// Those of integers all have one type on the left.
  std::span<const MatrixInstruction> instructions;
  /// Whether plain arithmetic stands in for the instructions on vectors, so that a row's kernels
  /// can run on a processor that lacks them.
  bool emulates_dots = false;

  /// That type.
  std::optional<DType> integer_dot() const;
};

/// Work is cut into at least this many tasks where there is enough of it: one for each core of a
/// large processor, and enough for a few cores to finish together.
inline constexpr int64_t wanted_tasks = 64;

/// All that code generation knows about a processor.
struct Target {
  Isa isa;
  int64_t l1_bytes = 32 << 10;   ///< A core's data cache.
  int64_t l2_bytes = 512 << 10;  ///< A core's share.
  Vendor vendor = Vendor::Other;
  /// How many may share a kernel. It decides how finely small ones are cut, and never a result.
  int cores = 1;

  /// Two for each core, so that they finish together. Two cores gain less from that than it costs.
  int64_t least_tasks() const { return std::min<int64_t>(2 * (cores - 1), wanted_tasks); }
  Target with_tile_vectors(int vectors) const {
    Target narrower = *this;
    narrower.isa.tile_vectors = vectors;
    return narrower;
  }

  int lanes(DType dtype) const { return isa.vector_bytes / size_in_bytes(dtype); }
  /// Lanes in a loop over any mix of types: float32 fills one register.
  int loop_lanes() const { return lanes(DType::F32); }
  /// The lanes of a register tile. Types narrower than 32 bits do not fill their registers.
  int tile_lanes(DType dtype) const {
    return size_in_bytes(dtype) > 4 ? lanes(dtype) : loop_lanes();
  }
  /// Whether the dot product of int8 sums pairs into int16, as x86's does without VNNI.
  bool sums_pairs(std::optional<DType> dot) const {
    return dot == DType::I8 && isa.integer_dot() == DType::I16;
  }
  /// The columns of a register tile, and so of a packed panel.
  int panel_width(DType dtype) const { return isa.tile_vectors * tile_lanes(dtype); }

  /// The best instruction for at most so many rows of bfloat16, or of any integer, with the speed
  /// that it has there. One for bfloat16 must beat float32.
  std::optional<MatrixInstruction> fastest(DType element, int64_t rows = INT64_MAX) const;
};

/// The rows that the microkernel of AMX takes at once: two tiles' worth.
inline constexpr int amx_rows = 32;
/// The most that it takes of the depth at once.
inline constexpr int amx_depth_bytes = 64;

/// Every row of the table, each architecture's from least to most capable.
std::span<const Isa> known_isas();

/// Whether this processor and operating system can run `isa`.
bool host_supports(const Isa& isa);

/// This processor, with the best instruction set that it has, up to `VITRIFY_ISA` if that is set.
/// Its cores are those that the process may use, or `VITRIFY_CORES`.
Target host_target();

}  // namespace vitrify::cpu

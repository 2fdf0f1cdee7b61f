#pragma once

#include "cuda/emit/templates.h"

/// What matmul, convolution and attention share: tiles in shared memory, the copies that fill them,
/// the microkernel, and the epilogue.
///
/// A warp holds its sums as *fragments* of 16 rows by 8 columns, row by row. Of each, lane 4 g + t
/// has four: columns 2 t and 2 t + 1 of row g, then those of row g + 8.
namespace vitrify::cuda {

inline constexpr int fragment_rows = 16;
inline constexpr int fragment_columns = 8;
inline constexpr int fragment_size = 4;

/// Rows of chunks in shared memory.
struct SharedTile {
  codegen::Value start;
  int rows;
  int chunks;

  int bytes() const;
  /// Tile number `count` of a series that lie `pitch` bytes apart.
  SharedTile stage(const codegen::Value& count, int pitch) const;
  /// `more_rows` is a multiple of 8.
  SharedAddress at(const codegen::Value& row, const codegen::Value& chunk, int more_rows = 0,
                   int more_chunks = 0) const;
};

/// The corner of this block's tile of the result.
struct Corner {
  BodyEmitter batch;  ///< It knows the parallel loops.
  codegen::Value row;
  codegen::Value column;
};
Corner find_corner(const BodyEmitter& emitter);

/// Copies one tile after another of a matrix into shared memory, with zeros beyond its edges.
class TileCopy {
 public:
  /// The matrix has a row for each trip of `rows`, and its chunks lie along `depth`. All the tiles
  /// start at `first` of one of these, and `moving` is the other.
  TileCopy(const BodyEmitter& emitter, const Access& matrix, std::span<const Guard> guards,
           const Loop& rows, const Loop& depth, const Loop& moving, const codegen::Value& first,
           const SharedTile& shape);

  /// Starts this thread's copies of the tile at `first` of the moving loop.
  void start(const SharedTile& to, const codegen::Value& first) const;

 private:
  struct Chunk {
    BodyEmitter emitter;  ///< It knows the loop that does not move.
    codegen::Pointer base;
    codegen::Value row;
    int more_rows;
    codegen::Value chunk;
    codegen::Value step;  ///< Along the moving loop, from the tile's start.
    codegen::Value is_valid;
    codegen::Value exists;
  };

  std::span<const Guard> guards_;
  const Loop& moving_;
  Extent moving_offset_;
  bool may_pass_end_;
  std::vector<Chunk> chunks_;
};

/// A warp's part of a tile, from `first` on.
struct WarpRows {
  SharedTile tile;
  codegen::Value first;
  int count;
};

/// Adds the product of each row of `left` with each of `right` to the fragments in `sums`.
codegen::Values multiply(Builder& builder, const ScheduledKernel& kernel, const WarpRows& left,
                         const WarpRows& right, codegen::Values sums);

/// Runs the kernel's body on each of the block's sums, and stores. It takes all of shared memory,
/// in which no copy may be in flight.
void finish_tile(const Corner& corner, const codegen::Values& sums);

}  // namespace vitrify::cuda

#pragma once

#include "cuda/emit/templates.h"

/// Tiles in shared memory, and the copies that fill them.
namespace vitrify::cuda {

/// Rows of chunks in shared memory. If a row is 2, 4 or 8 chunks with no gap after it, they are
/// swizzled as `wgmma` expects, so that eight rows of one chunk lie in different banks.
struct SharedTile {
  codegen::Value start;
  int rows;
  int chunks;
  int pitch = chunks * chunk_bytes;

  int bytes() const { return rows * pitch; }
  SharedTile moved_by(const codegen::Value& offset) const {
    return {start + offset, rows, chunks, pitch};
  }
  /// `more_rows` is a multiple of 8.
  SharedAddress at(const codegen::Value& row, const codegen::Value& chunk, int more_rows = 0,
                   int more_chunks = 0) const;
};

/// The corner of a tile of the result.
struct Corner {
  BodyEmitter batch;  ///< It knows the parallel loops.
  codegen::Value row;
  codegen::Value column;
};
/// Tiles are numbered down `stack` rows of them, then across.
Corner find_corner(const BodyEmitter& emitter, const codegen::Value& number, int stack = 1);

/// Copies one tile after another of a matrix into shared memory, as one of its loops moves on.
class TileCopy {
 public:
  /// Where a chunk of the tile comes from.
  struct Source {
    BodyEmitter emitter;      ///< It knows all the loops but the moving one.
    codegen::Value step;      ///< Along the moving loop, from the tile's start.
    codegen::Value is_valid;  ///< If it is given and false, the chunk is zeros.
    codegen::Value lead;      ///< If it is given, elements to add to the matrix's offset.
  };
  using Locate = std::function<Source(const codegen::Value& row, const codegen::Value& chunk)>;

  /// `locate` gets indices.
  TileCopy(const BodyEmitter& emitter, const Access& matrix, std::span<const Guard> guards,
           const Loop& moving, const SharedTile& shape, const Locate& locate);

  /// Starts this thread's copies of the tile at `first` of the moving loop, `offset` bytes on from
  /// its shape's place. Chunks from `end` on are zeros. If it `is_whole`, all or none of them are.
  void start(const codegen::Value& offset, const codegen::Value& first, const codegen::Value& end,
             bool is_whole) const;

 private:
  struct Chunk {
    Source source;
    codegen::Pointer base;
    codegen::Values guards;  ///< The parts that do not move.
    SharedAddress target;
    codegen::Value exists;
  };

  std::span<const Guard> guards_;
  int variable_;
  Extent moving_offset_;
  bool is_linear_;
  std::vector<Chunk> chunks_;
};

}  // namespace vitrify::cuda

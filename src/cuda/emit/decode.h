#pragma once

#include "cuda/emit/microkernel.h"

namespace vitrify::cuda {

/// One slice of a packed side, in shared memory. The last two have a row of words for each group.
struct PackedSlice {
  WarpRows rows;
  SharedTile places;
  SharedTile factors;
};

/// Decodes a warp's rows in its registers, from the layout that select/packing.h describes.
RowRegisters decode_rows(const MatrixInstruction& instruction, const Matmul& how,
                         const PackedSlice& slice);

}  // namespace vitrify::cuda

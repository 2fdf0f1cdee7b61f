#pragma once

#include "cpu/emit/microkernel.h"

/// The microkernel of Intel's AMX. Two tiles of rows meet two of a panel's vectors in four tiles of
/// sums, which fills the eight registers. Each trip of the depth's innermost loop is one
/// instruction's depth.
namespace vitrify::cpu::amx {

/// Runs `body` with the registers shaped for trips of `depth_bytes`, and then frees them.
void with_tiles(Builder& builder, int depth_bytes, const std::function<void()>& body);

/// As `multiply_in_memory`. The panel holds words that need no decoding.
void multiply(BodyEmitter& emitter, const Microkernel& tile, const TileShape& shape,
              const codegen::Pointer& sums, const codegen::Value& resumes);

/// Points `tile` at a packed copy of its rows that starts at `packed`. A convolution's rows are not
/// evenly spaced, and a short tile's do not all exist.
void use_packed_rows(BodyEmitter& emitter, Microkernel& tile, const codegen::Pointer& packed);
/// Copies the first row of `tile` there, as row `number`.
void pack_row(BodyEmitter& emitter, const Microkernel& tile, const codegen::Value& number,
              const codegen::Pointer& packed);

}  // namespace vitrify::cpu::amx

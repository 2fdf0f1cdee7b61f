#include "cpu/emit/amx.h"

#include <llvm/IR/IntrinsicsX86.h>

#include <algorithm>
#include <array>

#include "codegen/arithmetic.h"
#include "codegen/state.h"

namespace vitrify::cpu::amx {
namespace {

using codegen::Pointer;
using codegen::Value;
using codegen::Values;
namespace intrinsic = llvm::Intrinsic;

/// The rows of a tile, and the words in a row.
constexpr int side = 16;
// The registers. Those of the sums come first.
constexpr int first_left = 4;
constexpr int first_right = 6;
constexpr int registers = 8;

void issue(Builder& builder, intrinsic::ID id, std::initializer_list<int> tiles,
           std::initializer_list<llvm::Value*> others = {}) {
  llvm::IRBuilder<>& ir = builder.state().ir;
  std::vector<llvm::Value*> arguments;
  for (const int tile : tiles) arguments.push_back(ir.getInt8(tile));
  arguments.insert(arguments.end(), others);
  ir.CreateIntrinsic(ir.getVoidTy(), id, arguments);
}

/// Loads or stores a tile whose rows are `stride` elements apart.
void move(intrinsic::ID id, int tile, const Pointer& first, const Value& stride) {
  issue(Builder::of(first), id, {tile}, {first.raw, (stride * size_in_bytes(first.dtype)).raw});
}

/// As with VNNI, one side of bytes is unsigned.
intrinsic::ID instruction_for(DType left) {
  if (left == DType::BF16) return intrinsic::x86_tdpbf16ps;
  return left == DType::U8 ? intrinsic::x86_tdpbusd : intrinsic::x86_tdpbsud;
}

}  // namespace

void with_tiles(Builder& builder, int depth_bytes, const std::function<void()>& body) {
  // The palette; from byte 16 on, the bytes in each tile's rows as uint16; from 48 on, its rows.
  std::array<uint8_t, 64> shapes{1};
  for (int tile = 0; tile < registers; ++tile) {
    const bool is_left = tile >= first_left && tile < first_right;
    shapes.at(16 + 2 * tile) = is_left ? depth_bytes : 4 * side;
    shapes.at(48 + tile) = tile >= first_right ? depth_bytes / 4 : side;
  }
  const Pointer memory = builder.local(DType::U8, shapes.size());
  llvm::Value* bytes = llvm::ConstantDataVector::get(builder.state().ir.getContext(), shapes);
  builder.store(memory, {&builder, bytes, DType::U8, shapes.size()});
  issue(builder, intrinsic::x86_ldtilecfg, {}, {memory.raw});
  body();
  issue(builder, intrinsic::x86_tilerelease, {});
}

void multiply(BodyEmitter& emitter, const Microkernel& tile, const TileShape& shape,
              const Pointer& sums, const Value& resumes) {
  Builder& builder = emitter.builder();
  const int down = shape.height / side;
  const Value row_stride = emitter.index(tile.row_stride);
  const Value panel_stride = builder.index(tile.panel.width(sums.dtype));
  const Value sums_stride = builder.index(int64_t{shape.vectors} * side);
  Microkernel pass = tile;
  for (int64_t first = 0; first < shape.vectors; first += 2, pass.prefetches.clear()) {
    const int across = std::min(2, static_cast<int>(shape.vectors - first));
    const auto for_each_sum = [&](const std::function<void(int, int)>& visit) {
      for (int i = 0; i < down * across; ++i) visit(i / across, i % across);
      return Values();
    };
    const auto move_sums = [&](intrinsic::ID id) {
      return for_each_sum([&](int y, int x) {
        move(id, 2 * y + x, sums + sums_stride * (y * side) + (first + x) * side, sums_stride);
      });
    };
    const auto clear = [&](int y, int x) { issue(builder, intrinsic::x86_tilezero, {2 * y + x}); };
    builder.branch(
        resumes, [&] { return move_sums(intrinsic::x86_tileloadd64); },
        [&] { return for_each_sum(clear); });
    const auto trip = [&](BodyEmitter& inner, const auto& /*steps*/, const Values& /*none*/) {
      const Pointer left = inner.advance(tile.rows.front(), tile.row_step);
      const Pointer right = inner.advance(tile.panel.rows.start, tile.panel.rows.step);
      return for_each_sum([&](int y, int x) {
        constexpr intrinsic::ID load = intrinsic::x86_tileloadd64;
        if (x == 0) move(load, first_left + y, left + row_stride * (y * side), row_stride);
        if (y == 0) move(load, first_right + x, right + (first + x) * side, panel_stride);
        issue(builder, instruction_for(tile.panel.packing.dot.value()),
              {2 * y + x, first_left + y, first_right + x});
      });
    };
    for_each_trip(emitter, pass, {}, trip);
    move_sums(intrinsic::x86_tilestored64);
  }
}

void use_packed_rows(BodyEmitter& emitter, Microkernel& tile, const Pointer& packed) {
  const int64_t step = tile.panel.packing.step_depth();
  const Stream copy = lay_out_steps(emitter, tile, packed, step * amx_rows);
  tile.rows = {copy.start};
  tile.row_step = copy.step;
  tile.row_stride = step * tile.depth.back().unroll;
}

void pack_row(BodyEmitter& emitter, const Microkernel& tile, const Value& number,
              const Pointer& packed) {
  Microkernel copy = tile;
  use_packed_rows(emitter, copy, packed);
  const Pointer row = copy.rows.front() + number * emitter.index(copy.row_stride);
  const ScheduledLoop& innermost = tile.depth.back();
  const int step = tile.panel.packing.step_depth();
  const int run = stride_along(tile.row_step, innermost.variable) == step ? innermost.unroll : 1;
  const auto trip = [&](BodyEmitter& inner, const std::vector<Shift>& steps, const Values& none) {
    for (int64_t i = 0; i < std::ssize(steps); i += run) {
      const Pointer from = inner.advance(tile.rows.front(), tile.row_step, steps[i]);
      inner.builder().store(inner.advance(row, copy.row_step + i * step),
                            inner.builder().load(from, run * step));
    }
    return none;
  };
  for_each_trip(emitter, tile, {}, trip);
}

}  // namespace vitrify::cpu::amx

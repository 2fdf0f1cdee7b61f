// wgmma, for swizzled tiles. Only B may be transposed. Each of the four warps multiplies its
// own 16 rows at once, as loads of fragments and mma.sync would. The wait reads the tiles again, so
// a write that came before it is a race.
#include <cstring>

#include "lanewise.h"
#include "matrix.h"

namespace ptx {
namespace {

constexpr unsigned group_warps = 4;

const uint8_t* read_rows(Warp& warp, const Warp::TileRead& read, unsigned i) {
  return warp.block->shared.read<16>(read.addresses[i],
                                     warp.first_thread + SharedMemory::whole_warp + i);
}

const uint8_t* read_together(Warp& warp, const Warp::TileRead& read) {
  if (Mbarriers& mbarriers = warp.block->mbarriers; mbarriers.is_filled(read.addresses[0])) {
    for (unsigned i = 0; i < read.count; ++i) mbarriers.read(read.addresses[i], warp.first_thread);
    return warp.block->shared.bytes();
  }
  return warp.block->shared.read_together(read.addresses, read.count, 16,
                                          warp.first_thread + SharedMemory::whole_warp);
}

// Two chunks of 16 rows of A, or of the 8 columns of B that start at the immediate. If the mode
// says that B is transposed, a chunk has those columns for one of the 16 depths.
void load_tile(Warp& warp, const Instruction& instruction, Mask) {
  const unsigned matrices = instruction.outputs;
  const uint64_t* descriptors = warp.at<uint64_t>(instruction.operands[matrices]);
  const uint64_t descriptor = descriptors[0];
  if (descriptors[lanes - 1] != descriptor)
    fail_thread(warp.first_thread, "the descriptors of wgmma differ");
  if (!warp.is_fenced) fail_thread(warp.first_thread, "wgmma.fence must come first");
  const Extent& block = warp.block->launch.block;
  if ((warp.first_thread | (group_warps * lanes - 1)) >= block[0] * block[1] * block[2])
    fail_thread(warp.first_thread, "wgmma needs whole warp groups");
  const unsigned swizzle = descriptor >> 62;
  if (swizzle == 0 || (descriptor >> 49 & 7) != 0)
    fail_thread(warp.first_thread, "this descriptor is not modelled");
  const uint64_t pitch = 256 >> swizzle, start = (descriptor & 0x3fff) << 4,
                 stride = (descriptor >> 32 & 0x3fff) << 4;
  const uint64_t first =
      matrices == 4 ? warp.first_thread / lanes % group_warps * 16 : instruction.immediate;

  Warp::TileRead& read = warp.tile_reads.emplace_back();
  read.batch = warp.batches;
  read.count = 8 * matrices;
  for (unsigned i = 0; i < read.count; ++i) {
    const uint64_t row = first + i % (4 * matrices), chunk = i / (4 * matrices);
    const uint64_t panel = (descriptor >> 16 & 0x3fff) << 4;
    const uint64_t plain =
        instruction.mode
            ? start + i / 8 * stride + i % 8 * pitch + 2 * first / pitch * panel + 2 * first % pitch
            : start + row / 8 * stride + row % 8 * pitch + chunk * 16;
    // The bits above 128 bytes pick the chunk, whatever the tile's start.
    read.addresses[i] = plain ^ (plain >> 3 & (pitch - 16));
  }
  const uint8_t* memory = read_together(warp, read);
  for (unsigned i = 0; i < read.count; ++i) {
    std::memcpy(warp.at<uint8_t>(instruction.operands[i / 8]) + i % 8 * 16,
                memory ? memory + read.addresses[i] : read_rows(warp, read, i), 16);
  }
  for (unsigned matrix = 0; instruction.mode && matrix < matrices; ++matrix) {
    auto* elements = warp.at<uint16_t>(instruction.operands[matrix]);
    for (unsigned row = 0; row < 8; ++row) {
      for (unsigned column = 0; column < row; ++column)
        std::swap(elements[8 * row + column], elements[8 * column + row]);
    }
  }
}

void fence(Warp& warp, const Instruction&, Mask) { warp.is_fenced = true; }

void commit(Warp& warp, const Instruction&, Mask) { ++warp.batches; }

void wait(Warp& warp, const Instruction& instruction, Mask) {
  std::erase_if(warp.tile_reads, [&](const Warp::TileRead& read) {
    if (warp.batches - read.batch <= instruction.immediate) return false;
    for (unsigned i = read_together(warp, read) ? read.count : 0; i < read.count; ++i)
      read_rows(warp, read, i);
    return true;
  });
}

void decode_product(Decoder& decoder) {
  const MatrixTypes types = take_matrix_types(decoder);
  const size_t count = decoder.operand(0).parts.size();
  if (count % 4 != 0 ||
      !decoder.take("m64n" + std::to_string(2 * count) + "k" + std::to_string(types.depth)))
    decoder.refuse();
  const bool is_transposed =
      types.depth == 16 && decoder.operand(decoder.operand_count() - 1).bits == 1;
  // Neither side may be negated.
  for (size_t i = 4; i < decoder.operand_count() - is_transposed; ++i) {
    if (decoder.operand(i).bits != (i < 6 ? 1 : 0)) decoder.refuse();
  }
  const std::vector<Value> a =
      decoder.operand(1).kind == Operand::list
          ? take_registers(decoder, 1, 4)
          : emit_collective(decoder, load_tile, 4, {std::vector{decoder.source(1, b64)}});
  const std::vector<Value> descriptor{decoder.source(2, b64)};
  const bool always_keeps =
      decoder.operand(3).kind == Operand::integer && decoder.operand(3).bits != 0;
  std::vector<Value> all = take_registers(decoder, 0, count);
  for (size_t first = 0; first < count; first += 4) {
    const std::span sums = std::span(all).subspan(first, 4);
    for (Value& sum : sums.first(always_keeps ? 0 : 4)) {
      sum = decoder.apply(lanewise([](uint32_t bits, uint32_t keeps) { return bits & keeps; }),
                          {sum, decoder.source(3, predicate)});
    }
    const std::vector<Value> b = emit_collective(decoder, load_tile, 2, {descriptor});
    decoder.last().immediate = static_cast<int64_t>(2 * first);
    decoder.last().mode = is_transposed;
    const std::vector<Value> results = emit_collective(decoder, types.multiply, 4, {a, b, sums});
    for (size_t i = 0; i < 4; ++i)
      decoder.assign(decoder.operand(0).parts[first + i], results[i], b32);
  }
}

}  // namespace

void decode_warp_group(Decoder& decoder) {
  if (decoder.name() == "fence") {
    // The interpreter has one view of memory.
    if (!decoder.take("proxy") || !decoder.take("async")) decoder.refuse();
    decoder.take("shared::cta");
    return;
  }
  const int step = decoder.take_any({"fence", "commit_group", "wait_group", "mma_async"});
  if (step < 0 || !decoder.take("sync") || !decoder.take("aligned")) decoder.refuse();
  if (step == 3) return decode_product(decoder);
  decoder.emit(step == 0 ? fence : step == 1 ? commit : wait, {}, {}, Flow::whole_warp);
  if (step == 2) decoder.last().immediate = static_cast<int64_t>(decoder.operand(0).bits);
}

}  // namespace ptx

// cp.async and ldmatrix, which bring tiles to the tensor cores through shared memory.
#include <cstring>

#include "addressing.h"
#include "traffic.h"

namespace ptx {
namespace {

// The bytes are copied at once, but nothing may touch them until the thread has waited.
template <unsigned Size>
void copy_async(Warp& warp, const Instruction& instruction, Mask mask) {
  Block& block = *warp.block;
  warp.check_not_early();
  alignas(32) uint64_t targets[lanes], sources[lanes];
  const uint32_t* lengths = warp.at(instruction.operands[2]);
  Mask reading = 0;
  for (unsigned lane = 0; lane < lanes; ++lane) reading |= Mask{lengths[lane] != 0} << lane;
  reading &= mask;
  find_addresses(warp, instruction.operands[0], access_of(instruction).wide_base,
                 static_cast<int32_t>(instruction.immediate), Size, mask, targets);
  find_addresses(warp, instruction.operands[1], true, instruction.immediate >> 32, Size, reading,
                 sources);
  Warp::Copy& copy = warp.copies.emplace_back();
  copy.mask = mask;
  copy.size = Size;
  FOR_LANES(lane, mask) {
    const unsigned thread = warp.first_thread + lane, length = lengths[lane];
    if (length > Size) fail_thread(thread, "cp.async of %u bytes reads %u", Size, length);
    uint8_t* to = block.shared.write<Size>(targets[lane], thread, true);
    if (length == Size) {
      std::memcpy(to, block.global.read(sources[lane], Size, thread, true), Size);
    } else {
      std::memset(to, 0, Size);
      if (length) std::memcpy(to, block.global.read(sources[lane], length, thread, true), length);
    }
    copy.addresses[lane] = targets[lane];
    copy.groups[lane] = warp.committed[lane];
  }
  count_global(block, sources, Size, reading);
  count_shared(block, targets, Size, mask);
}

void commit_group(Warp& warp, const Instruction&, Mask mask) {
  FOR_LANES(lane, mask) { ++warp.committed[lane]; }
}

void wait_group(Warp& warp, const Instruction& instruction, Mask mask) {
  for (Warp::Copy& copy : warp.copies) {
    FOR_LANES(lane, mask & copy.mask) {
      if (warp.committed[lane] - copy.groups[lane] <= instruction.immediate) continue;
      warp.block->shared.land(copy.addresses[lane], copy.size, warp.first_thread + lane);
      copy.mask &= ~(1U << lane);
    }
  }
  std::erase_if(warp.copies, [](const Warp::Copy& copy) { return copy.mask == 0; });
}

// Each group of eight lanes names the rows of one 8 by 8 matrix of 16-bit numbers. Lane 4r + c
// receives columns 2c and 2c + 1 of row r.
void load_matrices(Warp& warp, const Instruction& instruction, Mask mask) {
  if (mask != all_lanes) fail_thread(warp.first_thread, "ldmatrix needs all 32 lanes");
  const Access access = access_of(instruction);
  const unsigned count = instruction.outputs;
  const Mask naming = all_lanes >> (lanes - 8 * count);
  alignas(32) uint64_t addresses[lanes];
  find_addresses(warp, instruction.operands[count], access.wide_base, instruction.immediate, 16,
                 naming, addresses);
  if (access.space == Space::generic) {
    for (uint64_t& address : addresses) address -= window(Space::shared);
  }
  SharedMemory& shared = warp.block->shared;
  const unsigned first = warp.first_thread + SharedMemory::whole_warp;
  const uint8_t* start = shared.read_together(addresses, 8 * count, 16, first);
  for (unsigned matrix = 0; matrix < count; ++matrix) {
    alignas(32) uint16_t rows[8][8];
    for (unsigned row = 0; row < 8; ++row) {
      const unsigned lane = 8 * matrix + row;
      std::memcpy(rows[row],
                  start ? start + addresses[lane] : shared.read<16>(addresses[lane], first + lane),
                  16);
    }
    auto* to = warp.at<uint16_t>(instruction.operands[matrix]);
    if (!access.detail) {
      std::memcpy(to, rows, sizeof rows);
      continue;
    }
    for (unsigned column = 0; column < 8; ++column) {
      for (unsigned row = 0; row < 8; ++row) to[8 * column + row] = rows[row][column];
    }
  }
  count_shared(*warp.block, addresses, 16, naming);
}

void decode_copy(Decoder& decoder) {
  if (!decoder.take("async")) decoder.refuse();
  if (const int step = decoder.take_any({"commit_group", "wait_all", "wait_group"}); step >= 0) {
    if (step != 2) decoder.emit(commit_group, {}, {});
    if (step != 0) decoder.emit(wait_group, {}, {});
    if (step == 2) decoder.last().immediate = static_cast<int64_t>(decoder.operand(0).bits);
    return;
  }
  const uint64_t size = decoder.operand(2).bits;
  if (!decoder.take("global") || (size != 16 && (decoder.take("cg") || (size != 4 && size != 8)))) {
    decoder.refuse();
  }
  int64_t to_offset = 0, from_offset = 0;
  const Value to = decoder.base(0, to_offset), from = decoder.base(1, from_offset);
  const Access access = take_access(decoder, to);
  if (access.space != Space::shared || !decoder.is_wide(from)) decoder.refuse();
  const Value length = decoder.source(decoder.operand_count() > 3 ? 3 : 2, b32);
  const Handler handler = size == 16 ? copy_async<16> : size == 8 ? copy_async<8> : copy_async<4>;
  set_access(decoder.emit(handler, {}, {to, from, length}), access,
             from_offset << 32 | static_cast<uint32_t>(to_offset));
}

void decode_matrix_load(Decoder& decoder) {
  const int logarithm = decoder.take_any({"x1", "x2", "x4"});
  if (logarithm < 0 || !decoder.take("sync") || !decoder.take("aligned") || !decoder.take("m8n8") ||
      !decoder.take("b16")) {
    decoder.refuse();
  }
  int64_t offset = 0;
  const Value base = decoder.base(1, offset);
  const Access access{take_space(decoder), decoder.is_wide(base), false, decoder.take("trans")};
  if (access.space != Space::shared && access.space != Space::generic) decoder.refuse();
  std::vector<Value> values(size_t{1} << logarithm);
  for (Value& value : values) value = decoder.temporary(false);
  set_access(decoder.emit(load_matrices, values, {base}, Flow::whole_warp), access, offset);
  const Operand* targets = decoder.elements(0, values.size());
  for (size_t i = 0; i < values.size(); ++i) decoder.assign(targets[i], values[i], b32);
}

}  // namespace

bool decode_staging(Decoder& decoder) {
  if (decoder.name() == "cp") {
    decode_copy(decoder);
  } else if (decoder.name() == "ldmatrix") {
    decode_matrix_load(decoder);
  } else {
    return false;
  }
  return true;
}

}  // namespace ptx

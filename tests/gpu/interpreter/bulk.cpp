// Hopper's copy engine, the mbarriers on which it reports, and what else lets warps, or kernels,
// run apart from each other.
#include <algorithm>
#include <cstring>

#include "addressing.h"
#include "tensor_map.h"
#include "traffic.h"

namespace ptx {
namespace {

constexpr unsigned chunk_bytes = 16;
constexpr unsigned row_bytes = Mbarriers::line_bytes;
using Position = std::array<int64_t, 5>;

uint32_t word(const Warp& warp, const Instruction& instruction, unsigned operand, unsigned lane) {
  return warp.at(instruction.operands[operand])[lane];
}

// That of an mbarrier, which is the first input.
uint32_t place(const Warp& warp, const Instruction& instruction, unsigned lane) {
  return word(warp, instruction, instruction.outputs, lane) + instruction.immediate;
}

void create(Warp& warp, const Instruction& instruction, Mask mask) {
  FOR_LANES(lane, mask) {
    warp.block->mbarriers.create(place(warp, instruction, lane), word(warp, instruction, 1, lane),
                                 warp.first_thread + lane);
  }
}

void arrive(Warp& warp, const Instruction& instruction, Mask mask) {
  FOR_LANES(lane, mask) {
    warp.block->mbarriers.arrive(place(warp, instruction, lane), word(warp, instruction, 1, lane),
                                 warp.first_thread + lane);
  }
}

// The warp comes back to it until it gives true.
void try_wait(Warp& warp, const Instruction& instruction, Mask mask) {
  FOR_LANES(lane, mask) {
    warp.is_blocked |= !warp.block->mbarriers.try_wait(
        place(warp, instruction, lane), word(warp, instruction, 2, lane), warp.first_thread + lane);
  }
  if (warp.is_blocked) return;
  FOR_LANES(lane, mask) { warp.at(instruction.operands[0])[lane] = ~0U; }
}

void elect(Warp& warp, const Instruction& instruction, Mask mask) {
  FOR_LANES(lane, mask) {
    warp.at(instruction.operands[0])[lane] =
        static_cast<int>(lane) == std::countr_zero(mask) ? ~0U : 0;
  }
}

void wait_for_earlier_kernels(Warp& warp, const Instruction&, Mask) { warp.is_early = false; }

TensorMap map_at(const Block& block, uint64_t address, unsigned thread) {
  const std::vector<uint8_t>& parameters = block.launch.parameters;
  const uint64_t offset = address - window(Space::parameter);
  TensorMap map{.seal = 0};
  if (offset % 64 == 0 && offset < parameters.size() && offset + sizeof map <= parameters.size())
    std::memcpy(&map, &parameters[offset], sizeof map);
  if (map.seal != TensorMap::mark) fail_thread(thread, "no parameter holds a tensor map there");
  return map;
}

// One row of a box, with the 128-byte swizzle. Whatever lies outside the tensor is zeros.
void copy_row(Warp& warp, const TensorMap& map, const Position& at, uint32_t to, unsigned thread) {
  Block& block = *warp.block;
  bool is_inside = true;
  uint64_t from = map.address + at[0] * map.strides[0];
  for (unsigned axis = 1; axis < map.rank; ++axis) {
    is_inside &= at[axis] >= 0 && at[axis] < map.sizes[axis];
    from += at[axis] * map.strides[axis];
  }
  if (at[0] < 0 || at[0] * map.strides[0] % chunk_bytes != 0)
    fail_thread(thread, "a box must start on a chunk");
  const int64_t left = is_inside ? (map.sizes[0] - at[0]) * map.strides[0] : 0;
  uint64_t addresses[lanes] = {};
  Mask read = 0;
  for (unsigned chunk = 0; chunk < row_bytes / chunk_bytes; ++chunk) {
    uint8_t* bytes = block.shared.bytes() + to + (chunk ^ (to / row_bytes % 8)) * chunk_bytes;
    const auto length =
        static_cast<unsigned>(std::clamp<int64_t>(left - chunk * chunk_bytes, 0, chunk_bytes));
    std::memset(bytes, 0, chunk_bytes);
    if (length == 0) continue;
    addresses[chunk] = from + chunk * chunk_bytes;
    read |= 1U << chunk;
    std::memcpy(bytes, block.global.read_for_copy(addresses[chunk], length, thread, warp.is_early),
                length);
  }
  count_global(block, addresses, chunk_bytes, read);
}

// Operands: the target, the map, the mbarrier, the coordinates and any taps. The mode is the rank.
void copy_box(Warp& warp, const Instruction& instruction, Mask mask) {
  Block& block = *warp.block;
  FOR_LANES(lane, mask) {
    const unsigned thread = warp.first_thread + lane, rank = instruction.mode;
    const TensorMap map = map_at(block, warp.at<uint64_t>(instruction.operands[1])[lane], thread);
    const bool has_taps = instruction.count > 3 + rank;
    if (rank != map.rank || has_taps != (map.pixels > 0))
      fail_thread(thread, "the tensor map is of another kind");
    Position start{};
    unsigned rows = std::max<unsigned>(map.pixels, 1);
    for (unsigned axis = 0; axis < rank; ++axis) {
      start[axis] = static_cast<int32_t>(word(warp, instruction, 3 + axis, lane));
      if (axis > 0 && !has_taps) rows *= map.box[axis];
    }
    const auto past_last_window = [&](unsigned axis) {
      return int64_t{map.sizes[axis]} + map.upper[axis - 1];
    };
    for (unsigned axis = 1; has_taps && axis + 1 < rank; ++axis) {
      if (start[axis] < map.lower[axis - 1] || start[axis] >= past_last_window(axis))
        fail_thread(thread, "the first window lies outside the bounding box");
    }
    const uint32_t to = word(warp, instruction, 0, lane) + instruction.immediate;
    block.mbarriers.fill(to, rows * row_bytes,
                         word(warp, instruction, 2, lane) + (instruction.immediate >> 32), thread);
    Position at = start;
    for (unsigned row = 0; row < rows; ++row) {
      Position moved = at;
      for (unsigned axis = 1; has_taps && axis + 1 < rank; ++axis)
        moved[axis] += word(warp, instruction, 2 + rank + axis, lane) & 0xffff;
      copy_row(warp, map, moved, to + row * row_bytes, thread);
      for (unsigned axis = 1; axis < rank; ++axis) {
        const bool is_last = axis + 1 == rank, is_spatial = has_taps && !is_last;
        at[axis] += is_spatial ? map.steps[axis - 1] : 1;
        if (is_last ||
            at[axis] < (is_spatial ? past_last_window(axis) : start[axis] + map.box[axis]))
          break;
        at[axis] = is_spatial ? map.lower[axis - 1] : start[axis];
      }
    }
  }
}

void decode_box(Decoder& decoder) {
  const int rank = decoder.take_any({"2d", "3d", "4d", "5d"}) + 2;
  const bool has_taps = decoder.take("im2col");
  if (rank < 2 || !decoder.take("async") || !decoder.take("tensor") ||
      !decoder.take("shared::cluster") || !decoder.take("global") ||
      !decoder.take("mbarrier::complete_tx::bytes") ||
      decoder.operand_count() != (has_taps ? 4 : 3) ||
      std::ssize(decoder.operand(1).parts) != rank) {
    decoder.refuse();
  }
  int64_t to_offset = 0, map_offset = 0, mbarrier_offset = 0;
  std::vector<Value> inputs{decoder.base(0, to_offset), decoder.base(1, map_offset),
                            decoder.base(2, mbarrier_offset)};
  if (map_offset != 0 || decoder.is_wide(inputs[0]) || decoder.is_wide(inputs[2])) decoder.refuse();
  for (const Operand& coordinate : decoder.operand(1).parts)
    inputs.push_back(decoder.source(coordinate, b32));
  for (int i = 0; has_taps && i < rank - 2; ++i)
    inputs.push_back(decoder.source(decoder.elements(3, rank - 2)[i], b32));
  Instruction& instruction = decoder.emit(copy_box, {}, inputs);
  instruction.mode = rank;
  instruction.immediate = mbarrier_offset << 32 | static_cast<uint32_t>(to_offset);
}

void decode_mbarrier(Decoder& decoder) {
  const int step = decoder.take_any({"init", "arrive", "try_wait"});
  if (step < 0 || take_space(decoder) != Space::shared || !decoder.take("b64")) decoder.refuse();
  int64_t offset = 0;
  const Value base = decoder.base(step == 0 ? 0 : 1, offset);
  if (decoder.is_wide(base)) decoder.refuse();
  if (step == 0) {
    decoder.emit(create, {}, {base, decoder.source(1, b32)}).immediate = offset;
  } else if (step == 1) {
    const bool announces = decoder.take("expect_tx");
    if (decoder.operand(0).name != "_" || decoder.operand_count() != (announces ? 3 : 2))
      decoder.refuse();
    const Value bytes = announces ? decoder.source(2, b32) : decoder.constant(0);
    decoder.emit(arrive, {}, {base, bytes}).immediate = offset;
  } else {
    if (!decoder.take("parity")) decoder.refuse();
    const Value parity = decoder.source(2, b32), ended = decoder.temporary(false);
    decoder.emit(try_wait, {ended}, {base, parity}, Flow::wait).immediate = offset;
    decoder.assign(ended, predicate);
  }
}

}  // namespace

bool decode_bulk(Decoder& decoder) {
  const std::string_view name = decoder.name();
  if (name == "cp" && decoder.take("bulk")) {
    decode_box(decoder);
  } else if (name == "mbarrier") {
    decode_mbarrier(decoder);
  } else if (name == "elect") {
    if (!decoder.take("sync") || decoder.elements(0, 2)[0].name != "_") decoder.refuse();
    const Value members = decoder.source(1, b32), is_chosen = decoder.temporary(false);
    decoder.emit(elect, {is_chosen}, {members}, Flow::members);
    decoder.assign(decoder.elements(0, 2)[1], is_chosen, predicate);
  } else if (name == "griddepcontrol") {
    if (!decoder.take("launch_dependents") && decoder.take("wait"))
      decoder.emit(wait_for_earlier_kernels, {}, {});
  } else if (name == "setmaxnreg") {
    // The interpreter has registers enough. ptxas checks their number.
    if (decoder.take_any({"inc", "dec"}) < 0 || !decoder.take("sync") || !decoder.take("aligned") ||
        !decoder.take("u32")) {
      decoder.refuse();
    }
  } else if (name == "prefetch") {
    if (!decoder.take("tensormap")) decoder.refuse();
  } else {
    return name == "pmevent";  // Only a profiler sees it.
  }
  return true;
}

}  // namespace ptx

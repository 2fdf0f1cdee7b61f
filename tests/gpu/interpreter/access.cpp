// Loads, stores, atomics and copies, in every state space.
#include <algorithm>
#include <cinttypes>
#include <cstring>

#include "lanewise.h"
#include "traffic.h"

namespace ptx {
namespace {

// Generic addresses keep their space in the top byte, which is zero for global memory.
constexpr int window_shift = 56;
constexpr uint64_t window(Space space) {
  return space <= Space::global ? 0 : uint64_t{static_cast<uint8_t>(space)} << window_shift;
}

// The mode of an instruction that accesses memory.
struct Access {
  Space space;
  bool wide_base;
  bool unordered;
  uint8_t detail;  // Whether a load extends the sign, which atomic this is, or `trans`.
};

Access access_of(const Instruction& instruction) { return std::bit_cast<Access>(instruction.mode); }

void find_addresses(const Warp& warp, Value base, bool wide, int64_t offset, unsigned size,
                    Mask mask, uint64_t* __restrict addresses) {
  uint64_t any = 0;
  if (wide) {
    const uint64_t* bases = warp.at<uint64_t>(base);
    for (unsigned lane = 0; lane < lanes; ++lane) any |= addresses[lane] = bases[lane] + offset;
  } else {
    const uint32_t* bases = warp.at(base);
    for (unsigned lane = 0; lane < lanes; ++lane) {
      any |= addresses[lane] = bases[lane] + static_cast<uint32_t>(offset);
    }
  }
  if ((any & (size - 1)) == 0) return;
  FOR_LANES(lane, mask) {
    if (addresses[lane] % size == 0) continue;
    fail_thread(warp.first_thread + lane, "misaligned access of %u bytes at %#" PRIx64, size,
                addresses[lane]);
  }
}

// Calls `visit` with each space that the lanes address, and with the lanes that do.
template <class Visit>
void by_space(Space space, uint64_t* addresses, Mask mask, Visit visit) {
  while (mask) {
    Mask part = mask;
    Space found = space;
    if (space == Space::generic) {
      const uint64_t top = addresses[std::countr_zero(mask)] >> window_shift;
      const bool windowed = top >= window(Space::shared) >> window_shift &&
                            top <= window(Space::parameter) >> window_shift;
      found = windowed ? static_cast<Space>(top) : Space::global;
      FOR_LANES(lane, mask) {
        if (addresses[lane] >> window_shift == top) {
          addresses[lane] -= window(found);
        } else {
          part &= ~(1U << lane);
        }
      }
    }
    visit(found, part);
    mask &= ~part;
  }
}

void check_bounds(uint64_t address, unsigned size, uint64_t limit, unsigned thread,
                  const char* space) {
  if (address < limit && address + size <= limit) return;
  fail_thread(thread, "out of bounds: %u bytes at %" PRId64 " of %" PRIu64 " bytes of %s", size,
              static_cast<int64_t>(address), limit, space);
}

uint8_t* local_bytes(Block& block, uint64_t address, unsigned size, unsigned thread) {
  check_bounds(address, size, block.local_bytes, thread, "local memory");
  return block.local.data() + size_t{thread} * block.local_bytes + address;
}

// Fetches each lane's bytes into a row.
template <unsigned Size>
void gather(Warp& warp, Access access, uint64_t* addresses, Mask active, uint8_t* __restrict rows) {
  Block& block = *warp.block;
  const unsigned first = warp.first_thread;
  by_space(access.space, addresses, active, [&](Space space, Mask mask) {
    if (space == Space::shared && !access.unordered) {
      FOR_LANES(lane, mask) {
        std::memcpy(rows + lane * Size, block.shared.read<Size>(addresses[lane], first + lane),
                    Size);
      }
    } else if (space == Space::global) {
      FOR_LANES(lane, mask) {
        std::memcpy(rows + lane * Size,
                    block.global.read(addresses[lane], Size, first + lane, !access.unordered),
                    Size);
      }
    } else if (space == Space::parameter) {
      const std::vector<uint8_t>& parameters = block.launch.parameters;
      FOR_LANES(lane, mask) {
        check_bounds(addresses[lane], Size, parameters.size(), first + lane, "parameters");
        std::memcpy(rows + lane * Size, parameters.data() + addresses[lane], Size);
      }
    } else {
      FOR_LANES(lane, mask) {
        std::memcpy(rows + lane * Size,
                    space == Space::local
                        ? local_bytes(block, addresses[lane], Size, first + lane)
                        : block.shared.unordered(addresses[lane], Size, first + lane, true),
                    Size);
      }
    }
    if (space == Space::shared) count_shared(block, addresses, Size, mask);
    if (space == Space::global) count_global(block, addresses, Size, mask);
  });
}

template <unsigned Size>
void scatter(Warp& warp, Access access, uint64_t* addresses, Mask active, const uint8_t* rows) {
  Block& block = *warp.block;
  by_space(access.space, addresses, active, [&](Space space, Mask mask) {
    FOR_LANES(lane, mask) {
      const unsigned thread = warp.first_thread + lane;
      const uint64_t address = addresses[lane];
      uint8_t* to = nullptr;
      if (space == Space::shared) {
        to = access.unordered ? block.shared.unordered(address, Size, thread, false)
                              : block.shared.write<Size>(address, thread);
      } else if (space == Space::global) {
        to = block.global.write(address, Size, thread, !access.unordered);
      } else if (space == Space::local) {
        to = local_bytes(block, address, Size, thread);
      } else {
        fail_thread(thread, "store to a parameter");
      }
      std::memcpy(to, rows + lane * Size, Size);
    }
    if (space == Space::shared) count_shared(block, addresses, Size, mask);
    if (space == Space::global) count_global(block, addresses, Size, mask);
  });
}

template <class Element>
using LaneOf = std::conditional_t<sizeof(Element) == 8, uint64_t, uint32_t>;

template <class Element, unsigned Count>
void load(Warp& warp, const Instruction& instruction, Mask mask) {
  constexpr unsigned size = sizeof(Element) * Count;
  using Lane = LaneOf<Element>;
  const Access access = access_of(instruction);
  alignas(32) uint64_t addresses[lanes];
  alignas(32) Element rows[lanes][Count];
  alignas(32) Lane columns[Count][lanes];
  find_addresses(warp, instruction.operands[Count], access.wide_base, instruction.immediate, size,
                 mask, addresses);
  if (mask != all_lanes) std::memset(rows, 0, sizeof rows);
  gather<size>(warp, access, addresses, mask, reinterpret_cast<uint8_t*>(rows));
  const Lane sign = sizeof(Element) < 4 ? Lane{access.detail} << (8 * sizeof(Element) - 1) : 0;
  for (unsigned lane = 0; lane < lanes; ++lane) {
    for (unsigned i = 0; i < Count; ++i) columns[i][lane] = (rows[lane][i] ^ sign) - sign;
  }
  for (unsigned i = 0; i < Count; ++i) {
    Lane* to = warp.at<Lane>(instruction.operands[i]);
    if (mask == all_lanes) {
      std::memcpy(to, columns[i], sizeof columns[i]);
    } else {
      blend(to, columns[i], mask);
    }
  }
}

template <class Element, unsigned Count>
void store(Warp& warp, const Instruction& instruction, Mask mask) {
  constexpr unsigned size = sizeof(Element) * Count;
  const Access access = access_of(instruction);
  alignas(32) uint64_t addresses[lanes];
  alignas(32) Element rows[lanes][Count];
  find_addresses(warp, instruction.operands[Count], access.wide_base, instruction.immediate, size,
                 mask, addresses);
  for (unsigned i = 0; i < Count; ++i) {
    const auto* from = warp.at<LaneOf<Element>>(instruction.operands[i]);
    for (unsigned lane = 0; lane < lanes; ++lane) rows[lane][i] = from[lane];
  }
  scatter<size>(warp, access, addresses, mask, reinterpret_cast<const uint8_t*>(rows));
}

template <class Element>
Handler transfer(bool loads, unsigned count) {
  if (count == 1) return loads ? load<Element, 1> : store<Element, 1>;
  if (count == 2) return loads ? load<Element, 2> : store<Element, 2>;
  if constexpr (sizeof(Element) < 8) return loads ? load<Element, 4> : store<Element, 4>;
  return nullptr;
}

enum Atomic : uint8_t { add, least, most, both, either, differ, exchange, compare_and_swap };

template <class T>
void atomic(Warp& warp, const Instruction& instruction, Mask mask) {
  using Unsigned = std::make_unsigned_t<T>;
  const Access access = access_of(instruction);
  alignas(32) uint64_t addresses[lanes], scratch[lanes];
  find_addresses(warp, instruction.operands[1], access.wide_base, instruction.immediate, sizeof(T),
                 mask, addresses);
  T values[lanes];
  FOR_LANES(lane, mask) {
    scratch[lane] = addresses[lane];
    gather<sizeof(T)>(warp, access, scratch, 1U << lane, reinterpret_cast<uint8_t*>(values));
    const T old = values[lane], b = warp.at<T>(instruction.operands[2])[lane];
    const T results[] = {static_cast<T>(static_cast<Unsigned>(old) + b),
                         std::min(old, b),
                         std::max(old, b),
                         old & b,
                         old | b,
                         old ^ b,
                         b,
                         old == b ? warp.at<T>(instruction.operands[3])[lane] : old};
    values[lane] = results[access.detail];
    scatter<sizeof(T)>(warp, access, addresses, 1U << lane, reinterpret_cast<uint8_t*>(values));
    warp.at<T>(instruction.operands[0])[lane] = old;
  }
}

// The bytes are copied at once, but nothing may touch them until the thread has waited.
template <unsigned Size>
void copy_async(Warp& warp, const Instruction& instruction, Mask mask) {
  Block& block = *warp.block;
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
  for (unsigned matrix = 0; matrix < count; ++matrix) {
    alignas(32) uint16_t rows[8][8];
    for (unsigned row = 0; row < 8; ++row) {
      const unsigned lane = 8 * matrix + row;
      if (access.space == Space::generic) addresses[lane] -= window(Space::shared);
      const unsigned reader = warp.first_thread + lane + SharedMemory::whole_warp;
      std::memcpy(rows[row], warp.block->shared.read<16>(addresses[lane], reader), 16);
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

Space take_space(Decoder& decoder) {
  constexpr Space spaces[] = {Space::generic, Space::global, Space::global,    Space::shared,
                              Space::shared,  Space::local,  Space::parameter, Space::parameter};
  return spaces[1 + decoder.take_any({"global", "const", "shared", "shared::cta", "local", "param",
                                      "param::entry"})];
}

// Takes the space and the hints, which change nothing here.
Access take_access(Decoder& decoder, Value base) {
  decoder.take("nc");
  decoder.take_any({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  decoder.take_any({"L1::evict_first", "L1::evict_last", "L1::evict_normal", "L1::no_allocate"});
  decoder.take_any({"L2::64B", "L2::128B", "L2::256B"});
  const bool unordered = decoder.take_any({"volatile", "relaxed"}) >= 0;
  decoder.take_any({"cta", "gpu", "sys"});
  return {take_space(decoder), decoder.is_wide(base), unordered, 0};
}

void set_access(Instruction& instruction, Access access, int64_t offset) {
  instruction.mode = std::bit_cast<uint32_t>(access);
  instruction.immediate = offset;
}

void decode_transfer(Decoder& decoder, bool loads) {
  const Type type = decoder.take_type();
  const unsigned count = 1 << (decoder.take_any({"v2", "v4"}) + 1);
  const int bits = type.pair ? 32 : type.bits;
  const Handler handler = bits == 8    ? transfer<uint8_t>(loads, count)
                          : bits == 16 ? transfer<uint16_t>(loads, count)
                          : bits == 32 ? transfer<uint32_t>(loads, count)
                                       : transfer<uint64_t>(loads, count);
  if (!handler) decoder.refuse();
  int64_t offset = 0;
  const Value base = decoder.base(loads ? 1 : 0, offset);
  Access access = take_access(decoder, base);
  access.detail = type.kind == 's';
  const Operand* elements = decoder.elements(loads ? 0 : 1, count);
  std::vector<Value> values;
  for (unsigned i = 0; i < count; ++i) {
    values.push_back(loads ? decoder.temporary(type.wide()) : decoder.source(elements[i], type));
  }
  if (loads) {
    set_access(decoder.emit(handler, values, {base}), access, offset);
    for (unsigned i = 0; i < count; ++i) decoder.assign(elements[i], values[i], type);
  } else {
    values.push_back(base);
    set_access(decoder.emit(handler, {}, values), access, offset);
  }
}

void decode_atomic(Decoder& decoder, bool returns) {
  const Type type = decoder.take_type();
  const int kind = decoder.take_any({"add", "min", "max", "and", "or", "xor", "exch", "cas"});
  if (kind < 0 || type.is_float() || type.bits < 32) decoder.refuse();
  const size_t first = returns ? 1 : 0;
  int64_t offset = 0;
  const Value base = decoder.base(first, offset), result = decoder.temporary(type.wide());
  Access access = take_access(decoder, base);
  access.unordered = true;
  access.detail = kind;
  const Value b = decoder.source(first + 1, type);
  const Value c = kind == compare_and_swap ? decoder.source(first + 2, type) : b;
  const Handler handler = type.kind == 's' ? (type.wide() ? atomic<int64_t> : atomic<int32_t>)
                                           : (type.wide() ? atomic<uint64_t> : atomic<uint32_t>);
  set_access(decoder.emit(handler, {result}, {base, b, c}), access, offset);
  if (returns) decoder.assign(result, type);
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

void decode_address_conversion(Decoder& decoder) {
  const bool from_generic = decoder.take("to");
  const uint64_t base = window(take_space(decoder));
  if (!decoder.take_type().wide()) decoder.refuse();
  const Value change = decoder.constant(from_generic ? -base : base, true);
  decoder.assign(decoder.apply(lanewise([](uint64_t a, uint64_t b) { return a + b; }),
                               {decoder.source(1, b64), change}),
                 b64);
}

}  // namespace

bool decode_access(Decoder& decoder) {
  const std::string_view name = decoder.name();
  if (name == "ld" || name == "ldu" || name == "st") {
    decode_transfer(decoder, name != "st");
  } else if (name == "atom" || name == "red") {
    decode_atomic(decoder, name == "atom");
  } else if (name == "cp") {
    decode_copy(decoder);
  } else if (name == "ldmatrix") {
    decode_matrix_load(decoder);
  } else if (name == "cvta") {
    decode_address_conversion(decoder);
  } else {
    return false;
  }
  return true;
}

}  // namespace ptx

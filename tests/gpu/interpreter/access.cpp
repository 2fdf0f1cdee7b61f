// Loads, stores and atomics, in every state space.
#include <algorithm>
#include <cinttypes>
#include <cstring>

#include "addressing.h"
#include "lanewise.h"
#include "traffic.h"

namespace ptx {
namespace {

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
    const bool checked = space == Space::shared && !access.unordered;
    if (checked && block.mbarriers.is_filled(addresses[std::countr_zero(mask)])) {
      FOR_LANES(lane, mask) {
        block.mbarriers.read(addresses[lane], first + lane);
        std::memcpy(rows + lane * Size, block.shared.bytes() + addresses[lane], Size);
      }
    } else if (const uint8_t* start =
                   checked && mask == all_lanes
                       ? block.shared.read_together(addresses, lanes, Size, first)
                       : nullptr) {
#pragma GCC unroll 8
      for (unsigned lane = 0; lane < lanes; ++lane)
        std::memcpy(rows + lane * Size, start + addresses[lane], Size);
    } else if (checked) {
      FOR_LANES(lane, mask) {
        std::memcpy(rows + lane * Size, block.shared.read<Size>(addresses[lane], first + lane),
                    Size);
      }
    } else if (space == Space::global) {
      warp.check_not_early();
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

// Lanes of one instruction that store the same bytes at one address do not race: one store is made.
template <unsigned Size>
Mask without_repeats(const uint64_t* addresses, Mask mask, const uint8_t* rows) {
  bool seen[256] = {};
  Mask kept = 0;
  FOR_LANES(lane, mask) {
    bool repeats = false;
    if (std::exchange(seen[(addresses[lane] / Size * 0x9e3779b97f4a7c15) >> 56], true)) {
      for (unsigned other = 0; other < lane && !repeats; ++other) {
        repeats = addresses[other] == addresses[lane] && (kept >> other & 1) &&
                  std::memcmp(rows + other * Size, rows + lane * Size, Size) == 0;
      }
    }
    kept |= Mask{!repeats} << lane;
  }
  return kept;
}

template <unsigned Size>
void scatter(Warp& warp, Access access, uint64_t* addresses, Mask active, const uint8_t* rows) {
  Block& block = *warp.block;
  by_space(access.space, addresses, active, [&](Space space, Mask mask) {
    FOR_LANES(lane, space == Space::local ? mask : without_repeats<Size>(addresses, mask, rows)) {
      const unsigned thread = warp.first_thread + lane;
      const uint64_t address = addresses[lane];
      uint8_t* to = nullptr;
      if (space == Space::shared) {
        if (block.mbarriers.is_filled(address))
          fail_thread(thread, "a store over a box is not modelled");
        to = access.unordered ? block.shared.unordered(address, Size, thread, false)
                              : block.shared.write<Size>(address, thread);
      } else if (space == Space::global) {
        warp.check_not_early();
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

// Deals rows of four words out to four registers. Compilers do this poorly from a plain loop.
template <class RowOf>
void transpose(const Warp& warp, const Value* registers, RowOf row_of) {
  using Four = uint32_t __attribute__((vector_size(16)));
  Four *const x = warp.at<Four>(registers[0]), *const y = warp.at<Four>(registers[1]);
  Four *const z = warp.at<Four>(registers[2]), *const w = warp.at<Four>(registers[3]);
  for (unsigned i = 0; i < lanes / 4; ++i) {
    Four rows[4];
    for (unsigned j = 0; j < 4; ++j) std::memcpy(&rows[j], row_of(4 * i + j), sizeof(Four));
    const Four a = __builtin_shufflevector(rows[0], rows[1], 0, 4, 1, 5);
    const Four b = __builtin_shufflevector(rows[2], rows[3], 0, 4, 1, 5);
    const Four c = __builtin_shufflevector(rows[0], rows[1], 2, 6, 3, 7);
    const Four d = __builtin_shufflevector(rows[2], rows[3], 2, 6, 3, 7);
    x[i] = __builtin_shufflevector(a, b, 0, 1, 4, 5);
    y[i] = __builtin_shufflevector(a, b, 2, 3, 6, 7);
    z[i] = __builtin_shufflevector(c, d, 0, 1, 4, 5);
    w[i] = __builtin_shufflevector(c, d, 2, 3, 6, 7);
  }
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
  if constexpr (sizeof(Element) == 4 && Count == 4) {
    // What feeds a product's inner loop skips the copy into rows.
    const bool plain = access.space == Space::shared && !access.unordered && mask == all_lanes;
    if (const uint8_t* start =
            plain ? warp.block->shared.read_together(addresses, lanes, size, warp.first_thread)
                  : nullptr) {
      transpose(warp, instruction.operands, [&](unsigned lane) { return start + addresses[lane]; });
      return count_shared(*warp.block, addresses, size, mask);
    }
  }
  if (mask != all_lanes) std::memset(rows, 0, sizeof rows);
  gather<size>(warp, access, addresses, mask, reinterpret_cast<uint8_t*>(rows));
  if constexpr (sizeof(Element) == 4 && Count == 4) {
    if (mask == all_lanes)
      return transpose(warp, instruction.operands, [&](unsigned lane) { return rows[lane]; });
  }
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
  } else if (name == "cvta") {
    decode_address_conversion(decoder);
  } else {
    return false;
  }
  return true;
}

}  // namespace ptx

#include "amx_emulator.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace vitrify {

#if defined(__x86_64__)

namespace {

struct Tile {
  int rows;
  int bytes;
  std::array<std::array<uint32_t, 16>, 16> words;
};

// NOLINTNEXTLINE(*-avoid-non-const-global-variables): they are a thread's registers
thread_local std::array<Tile, 8> tiles;

void demand(bool holds, const char* what) {
  if (holds) return;
  static_cast<void>(std::fprintf(stderr, "illegal instruction: %s\n", what));
  std::abort();
}

Tile& configured(int number) {
  demand(number < 8 && tiles[number].rows > 0, "a tile is not configured");
  return tiles[number];
}

void configure(const uint8_t* shapes) {
  const auto is_zero = [&](int begin, int end) {
    return std::count(shapes + begin, shapes + end, 0) == end - begin;
  };
  demand(shapes[0] == 1 && is_zero(1, 16) && is_zero(32, 48) && is_zero(56, 64), "a bad palette");
  for (int i = 0; i < 8; ++i) {
    tiles[i] = {shapes[48 + i], shapes[16 + 2 * i] | shapes[17 + 2 * i] << 8, {}};
    demand(tiles[i].rows <= 16 && tiles[i].bytes <= 64 && tiles[i].bytes % 4 == 0, "a bad shape");
  }
}

/// `add` takes a word of each of the three.
template <typename Add>
void multiply(Tile& sums, const Tile& left, const Tile& right, const Add& add) {
  demand(&sums != &left && &sums != &right && &left != &right, "a tile is used twice");
  demand(sums.rows == left.rows && left.bytes == 4 * right.rows && sums.bytes == right.bytes,
         "the shapes do not match");
  for (int m = 0; m < sums.rows; ++m) {
    for (int k = 0; k < right.rows; ++k) {
      for (int n = 0; n < sums.bytes / 4; ++n) {
        sums.words[m][n] = add(sums.words[m][n], left.words[m][k], right.words[k][n]);
      }
    }
  }
}

template <typename Left, typename Right>
uint32_t add_bytes(uint32_t sum, uint32_t left, uint32_t right) {
  for (int shift = 0; shift < 32; shift += 8) {
    sum += static_cast<Left>(left >> shift) * static_cast<Right>(right >> shift);
  }
  return sum;
}

uint32_t add_halves(uint32_t sum, uint32_t left, uint32_t right) {
  const auto real = [](uint32_t bits) { return std::bit_cast<float>(bits); };
  return std::bit_cast<uint32_t>(real(sum) + real(left << 16) * real(right << 16) +
                                 real(left >> 16 << 16) * real(right >> 16 << 16));
}

/// An instruction with a VEX prefix of three bytes, in the map 0F38.
struct Decoded {
  int opcode;  ///< With the implied prefix above it: 1 for 66, 2 for F3, 3 for F2.
  int reg;
  int rm;
  int vvvv;
  bool is_memory;
  int64_t base;
  int64_t scaled_index;
  int length;
};

Decoded decode(const uint8_t* code, const greg_t* registers) {
  constexpr std::array names{REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                             REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                             REG_R12, REG_R13, REG_R14, REG_R15};
  demand(code[0] == 0xc4 && (code[1] & 0x1f) == 2 && (code[2] & 0x84) == 0, "it is not of AMX");
  const auto extension = [&](int bit) { return (~code[1] >> bit & 1) << 3; };
  const int mod = code[4] >> 6;
  Decoded result{.opcode = (code[2] & 3) << 8 | code[3],
                 .reg = (code[4] >> 3 & 7) | extension(7),
                 .rm = code[4] & 7,
                 .vvvv = ~code[2] >> 3 & 15,
                 .is_memory = mod != 3,
                 .length = 5};
  if (!result.is_memory) return result;
  int base = result.rm;
  if (base == 4) {
    const int sib = code[result.length++];
    const int index = (sib >> 3 & 7) | extension(6);
    if (index != 4) result.scaled_index = registers[names[index]] << (sib >> 6);
    base = sib & 7;
  }
  demand(mod != 0 || base != 5, "an address has no base");
  int32_t displacement = mod == 1 ? std::bit_cast<int8_t>(code[result.length]) * 1 : 0;
  if (mod == 2) std::memcpy(&displacement, code + result.length, sizeof displacement);
  result.length += mod == 2 ? 4 : mod;
  result.base = registers[names[base | extension(5)]] + displacement;
  return result;
}

void execute(const Decoded& it) {
  const auto row = [&](int64_t number) {
    return std::bit_cast<uint8_t*>(it.base + it.scaled_index * number);
  };
  const auto product = [&](const auto& add) {
    multiply(configured(it.reg), configured(it.rm), configured(it.vvvv), add);
  };
  switch (it.opcode) {
    case 0x049:  // ldtilecfg, tilerelease
      if (it.is_memory) return configure(row(1));
      tiles = {};
      return;
    case 0x349: configured(it.reg).words = {}; return;  // tilezero
    case 0x34b:                                         // tileloadd
    case 0x24b: {                                       // tilestored
      Tile& tile = configured(it.reg);
      for (int i = 0; i < tile.rows; ++i) {
        if (it.opcode == 0x34b) std::memcpy(tile.words[i].data(), row(i), tile.bytes);
        if (it.opcode == 0x24b) std::memcpy(row(i), tile.words[i].data(), tile.bytes);
      }
      return;
    }
    case 0x15e: return product(add_bytes<uint8_t, int8_t>);  // tdpbusd
    case 0x25e: return product(add_bytes<int8_t, uint8_t>);  // tdpbsud
    case 0x25c: return product(add_halves);                  // tdpbf16ps
    default: demand(false, "it is not emulated");
  }
}

void handle(int /*signal*/, siginfo_t* /*info*/, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const Decoded instruction = decode(std::bit_cast<const uint8_t*>(registers[REG_RIP]), registers);
  execute(instruction);
  registers[REG_RIP] += instruction.length;
}

}  // namespace

void emulate_amx() {
  struct sigaction action{};
  action.sa_sigaction = handle;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}

#else

void emulate_amx() {}

#endif

}  // namespace vitrify

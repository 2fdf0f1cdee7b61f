// Decoded instructions, and the state that they run on.
#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "global_memory.h"
#include "interpreter.h"
#include "mbarriers.h"
#include "shared_memory.h"

namespace ptx {

constexpr unsigned lanes = 32;
using Mask = uint32_t;
constexpr Mask all_lanes = ~Mask{0};

// A register: its number while decoding, and its offset in a warp's register file afterwards.
// A lane has 32 or 64 bits, of which a narrower value uses the lowest. True is all ones.
using Value = uint32_t;
constexpr Value no_value = ~Value{0};

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&, Mask);

enum class Flow : uint8_t {
  plain,
  branch,
  exit,
  whole_warp,  // Waits for all the lanes that are alive.
  members,     // Waits for the lanes that its last operand names.
  barrier,
  wait,  // Its handler may block the warp.
};

struct Instruction {
  Handler handler = nullptr;
  Flow flow = Flow::plain;
  bool guard_negated = false;
  uint8_t outputs = 0, count = 0;
  Value guard = no_value;
  Value operands[14] = {};  // Outputs come first.
  int64_t immediate = 0;    // An offset, a branch's target, or what the handler says.
  uint32_t mode = 0;
  uint32_t line = 0;
  Handler inner = nullptr;  // For a handler that wraps another.
};

enum class Special : uint8_t { constant, thread, block, block_size, grid_size, lane, warp };

// A register that no instruction writes.
struct Preset {
  Value value;
  Special special;
  bool wide;
  uint64_t bits;  // A constant, or an axis.
};

struct Program {
  std::vector<Instruction> instructions;
  std::vector<Preset> presets;
  std::vector<std::shared_ptr<Region>> variables;
  std::shared_ptr<const std::string> text;
  uint32_t register_bytes = 0, local_bytes = 0;
  uint32_t shared_start = 0;  // Where dynamic shared memory starts.
};

struct Block {
  const Launch& launch;
  const Options& options;
  GlobalMemory global;
  SharedMemory shared;
  uint32_t local_bytes;
  std::vector<uint8_t> local;
  Counts counts;
  Mbarriers mbarriers;
};

struct Warp {
  // Lanes that are at the same instruction.
  struct Group {
    uint32_t counter;
    Mask mask;
    bool parked;
  };
  // One cp.async instruction that has not been waited for.
  struct Copy {
    Mask mask;
    uint32_t size;
    uint32_t addresses[lanes];
    uint32_t groups[lanes];
  };

  // The chunks that a wgmma reads, until it has been waited for.
  struct TileRead {
    uint32_t batch, count;
    uint64_t addresses[lanes];
  };

  template <class Lane = uint32_t>
  Lane* at(Value value) const {
    return reinterpret_cast<Lane*>(registers + value);
  }

  uint8_t* registers = nullptr;
  Block* block = nullptr;
  unsigned first_thread = 0;
  Mask alive = 0;
  std::vector<Group> groups;
  std::vector<Copy> copies;
  uint32_t committed[lanes] = {};
  std::vector<TileRead> tile_reads;
  uint32_t batches = 0;
  bool is_fenced = false;
  bool is_blocked = false;
  const Instruction* barrier = nullptr;  // At which it waits for the whole block.
  bool is_early = false;                 // Whether the kernel before this one may still run.

  // Only the copy engine may read early, and only what no earlier kernel writes. On an H100, graphs
  // whose threads made such copies with cp.async ended in an illegal address.
  void check_not_early() const {
    if (is_early) fail_thread(first_thread, "access to global memory before griddepcontrol.wait");
  }
};

// Runs the statement that follows for each lane in a mask.
// NOLINTBEGIN(bugprone-macro-parentheses): `lane` is being declared.
#define FOR_LANES(lane, mask)                                                       \
  for (Mask rest = (mask), lane = 0; rest && (lane = std::countr_zero(rest), true); \
       rest &= rest - 1)
// NOLINTEND(bugprone-macro-parentheses)

inline Mask true_lanes(const uint32_t* predicate) {
  Mask mask = 0;
  for (unsigned lane = 0; lane < lanes; ++lane) mask |= predicate[lane] & (1U << lane);
  return mask;
}

void blend(uint32_t* to, const uint32_t* from, Mask mask);
void blend(uint64_t* to, const uint64_t* from, Mask mask);

// Gives each register its offset, sharing space among those that live within one basic block.
void place_registers(Program& program, const std::vector<bool>& wide,
                     const std::vector<bool>& temporary);

}  // namespace ptx

#include <algorithm>
#include <cstring>
#include <utility>

#include "machine.h"

namespace ptx {
namespace {

// Joins groups that have met, and returns the first in the program of those that can run.
Warp::Group* next_group(Warp& warp) {
  std::vector<Warp::Group>& groups = warp.groups;
  for (size_t i = 0; i < groups.size(); ++i) {
    for (size_t j = groups.size(); --j > i;) {
      if (groups[i].counter != groups[j].counter) continue;
      groups[i] = {groups[i].counter, groups[i].mask | groups[j].mask, false};
      groups[j] = groups.back();
      groups.pop_back();
    }
  }
  Warp::Group* first = nullptr;
  for (Warp::Group& group : groups) {
    if (!group.parked && (!first || group.counter < first->counter)) first = &group;
  }
  return first;
}

class Executor {
 public:
  Executor(const Kernel& kernel, const Launch& launch, const AddressSpace& memory,
           const Options& options)
      : kernel_(kernel),
        program_(*kernel.program),
        threads_(launch.block[0] * launch.block[1] * launch.block[2]),
        block_{launch,
               options,
               {memory, program_.variables, options, threads_},
               {launch.dynamic_shared_bytes ? program_.shared_start + launch.dynamic_shared_bytes
                                            : kernel.static_shared_bytes,
                options.check_unwritten_shared},
               program_.local_bytes,
               std::vector<uint8_t>(size_t{threads_} * program_.local_bytes, 0xff),
               {}},
        warps_((threads_ + lanes - 1) / lanes),
        registers_(warps_.size() * program_.register_bytes / sizeof(Line) + 1) {
    for (size_t index = 0; index < warps_.size(); ++index) {
      Warp& warp = warps_[index];
      warp.registers = registers_.data()->bytes + index * program_.register_bytes;
      warp.block = &block_;
      warp.first_thread = index * lanes;
      for (const Preset& preset : program_.presets) set(warp, preset);
    }
  }

  Counts run() {
    while (true) {
      try {
        run_grid();
        return block_.counts;
      } catch (const UnrecordedReaders&) {
        block_.global.undo();
        block_.counts = {};
      } catch (const ThreadFault& fault) {
        fail("%s\n  in kernel %s, block (%u, %u, %u), thread %u, at line %u: %s", fault.what(),
             kernel_.name.c_str(), position_[0], position_[1], position_[2], fault.thread,
             current_->line, line_text(current_->line).c_str());
      }
    }
  }

 private:
  struct alignas(64) Line {
    uint8_t bytes[64];
  };

  static Extent coordinates(uint64_t index, const Extent& extent) {
    return {static_cast<uint32_t>(index % extent[0]),
            static_cast<uint32_t>(index / extent[0] % extent[1]),
            static_cast<uint32_t>(index / extent[0] / extent[1])};
  }

  std::string line_text(uint32_t line) const {
    const std::string& text = *program_.text;
    size_t start = 0;
    while (--line > 0) start = text.find('\n', start) + 1;
    start = std::min(text.find_first_not_of(" \t", start), text.size());
    return text.substr(start, text.find('\n', start) - start);
  }

  void set(Warp& warp, const Preset& preset) const {
    for (unsigned lane = 0; lane < lanes; ++lane) {
      uint64_t bits = preset.bits;
      switch (preset.special) {
        case Special::constant: break;
        case Special::thread:
          bits = coordinates(warp.first_thread + lane, block_.launch.block)[bits];
          break;
        case Special::block: bits = position_[bits]; break;
        case Special::block_size: bits = block_.launch.block[bits]; break;
        case Special::grid_size: bits = block_.launch.grid[bits]; break;
        case Special::lane: bits = lane; break;
        case Special::warp: bits = warp.first_thread / lanes; break;
      }
      if (preset.wide) {
        warp.at<uint64_t>(preset.value)[lane] = bits;
      } else {
        warp.at(preset.value)[lane] = bits;
      }
    }
  }

  void run_grid() {
    const Extent& grid = block_.launch.grid;
    const uint64_t total = uint64_t{grid[0]} * grid[1] * grid[2];
    const uint64_t sample = block_.options.sampled_blocks;
    if (sample == 0 || sample >= total) {
      for (uint64_t index = 0; index < total; ++index) run_block(index);
      return;
    }
    run_block(0);
    // One from each of equal shares of the rest, so that none repeats.
    uint64_t random = total;
    for (uint64_t i = 2; i < sample; ++i) {
      const uint64_t share = (total - 2) / (sample - 2);
      random = random * 6364136223846793005ULL + 1442695040888963407ULL;
      run_block(1 + (i - 2) * share + (random >> 24) % share);
    }
    if (sample > 1) run_block(total - 1);
  }

  void run_block(uint64_t index) {
    position_ = coordinates(index, block_.launch.grid);
    ++block_.counts.blocks;
    block_.global.start_block();
    block_.shared.start_block();
    block_.mbarriers.start_block(block_.shared.size());
    for (Warp& warp : warps_) {
      const unsigned count = threads_ - warp.first_thread;
      warp.alive = count >= lanes ? all_lanes : (1U << count) - 1;
      warp.groups.assign(1, {0, warp.alive, false});
      warp.copies.clear();
      warp.tile_reads.clear();
      warp.is_fenced = false;
      warp.barrier = nullptr;
      warp.is_early = kernel_.starts_early;
      for (const Preset& preset : program_.presets) {
        if (preset.special == Special::block) set(warp, preset);
      }
    }
    while (true) {
      run_to_barrier();
      const Instruction* barrier = nullptr;
      unsigned arrived = 0;
      for (Warp& warp : warps_) {
        const Instruction* reached = std::exchange(warp.barrier, nullptr);
        if (!reached) continue;
        if (barrier && reached != barrier) {
          fail_thread(warp.first_thread, "divergent barrier: other threads wait at line %u",
                      barrier->line);
        }
        barrier = reached;
        arrived += std::popcount(warp.alive);
      }
      if (!barrier) break;
      if (arrived != threads_) {
        current_ = barrier;
        const auto waiting = std::ranges::find_if(warps_, &Warp::alive);
        fail_thread(waiting->first_thread + std::countr_zero(waiting->alive),
                    "divergent barrier: %u of %u threads have exited", threads_ - arrived,
                    threads_);
      }
      block_.global.barrier();
      block_.shared.barrier();
      block_.mbarriers.synchronize();
    }
    block_.mbarriers.end_block();
    if (std::ranges::all_of(warps_, &Warp::is_early))
      fail_thread(0, "the block ends without griddepcontrol.wait");
  }

  // Warps take turns until each has exited or reached a barrier of the whole block.
  void run_to_barrier() {
    while (true) {
      const Warp* blocked = nullptr;
      bool has_moved = false;
      for (Warp& warp : warps_) {
        if (warp.barrier || !warp.alive) continue;
        const uint64_t before = block_.counts.instructions;
        warp.barrier = run_warp(warp);
        has_moved |= block_.counts.instructions > before;
        if (!warp.barrier && warp.alive) blocked = &warp;
      }
      if (!blocked) return;
      if (has_moved) continue;
      current_ = &program_.instructions[blocked->groups.back().counter];
      fail_thread(blocked->first_thread, "deadlock: nothing will end the phase that it waits for");
    }
  }

  // Returns the barrier that the warp has reached, or null if it has exited or is blocked.
  const Instruction* run_warp(Warp& warp) {
    const auto waits_for_phase = [&](const Warp::Group& group) {
      return program_.instructions[group.counter].flow == Flow::wait;
    };
    for (Warp::Group& group : warp.groups) group.parked &= !waits_for_phase(group);
    while (Warp::Group* chosen = next_group(warp)) {
      const Warp::Group group = *chosen;
      *chosen = warp.groups.back();
      warp.groups.pop_back();
      if (run_group(warp, group.counter, group.mask)) return current_;
    }
    if (warp.groups.empty() || std::ranges::any_of(warp.groups, waits_for_phase)) return nullptr;
    current_ = &program_.instructions[warp.groups.front().counter];
    fail_thread(warp.first_thread + std::countr_zero(warp.groups.front().mask),
                "divergent barrier: other lanes of the warp wait at line %u",
                program_.instructions[warp.groups.back().counter].line);
  }

  // Runs lanes until they split, wait, exit or catch up with others. True if at a barrier.
  bool run_group(Warp& warp, uint32_t start, Mask active) {
    const Instruction* const code = program_.instructions.data();
    const Instruction* limit = code + program_.instructions.size();
    for (const Warp::Group& other : warp.groups) {
      if (other.counter > start) limit = std::min(limit, code + other.counter);
    }
    const auto leave = [&](const Instruction* next, Mask mask, bool parked = false) {
      if (mask) warp.groups.push_back({static_cast<uint32_t>(next - code), mask, parked});
      return false;
    };
    const Instruction* instruction = code + start;
    while (instruction < limit) {
      current_ = instruction;
      ++block_.counts.instructions;
      Mask mask = active;
      if (instruction->guard != no_value) {
        const Mask guard = true_lanes(warp.at(instruction->guard));
        mask &= instruction->guard_negated ? ~guard : guard;
      }
      if (instruction->flow == Flow::plain) [[likely]] {
        if (mask) instruction->handler(warp, *instruction, mask);
      } else if (mask == 0) {
        // The guard is false in every lane.
      } else if (instruction->flow == Flow::branch) {
        const Instruction* target = code + instruction->immediate;
        if (mask == active && warp.groups.empty()) {
          instruction = target;
          continue;
        }
        leave(target, mask);
        return leave(instruction + 1, active & ~mask);
      } else if (instruction->flow == Flow::wait) {
        instruction->handler(warp, *instruction, mask);
        if (std::exchange(warp.is_blocked, false))
          return --block_.counts.instructions, leave(instruction, active, true);
      } else if (instruction->flow == Flow::exit) {
        if (!warp.tile_reads.empty())
          fail_thread(warp.first_thread, "a wgmma was never waited for");
        warp.alive &= ~mask;
        for (Warp::Group& other : warp.groups) other.parked = false;
        return leave(instruction + 1, active & ~mask);
      } else {
        Mask needed = warp.alive;
        if (instruction->flow == Flow::members) {
          needed &= warp.at(instruction->operands[instruction->count - 1])[std::countr_zero(mask)];
        }
        if (needed & ~active) return leave(instruction, active, true);
        if (needed & ~mask) {
          fail_thread(warp.first_thread + std::countr_zero(needed & ~mask),
                      "divergent barrier: the guard differs within the warp");
        }
        if (instruction->flow == Flow::barrier) return !leave(instruction + 1, active);
        instruction->handler(warp, *instruction, mask);
      }
      ++instruction;
    }
    return leave(instruction, active);
  }

  const Kernel& kernel_;
  const Program& program_;
  const unsigned threads_;
  Block block_;
  std::vector<Warp> warps_;
  std::vector<Line> registers_;
  Extent position_ = {};
  const Instruction* current_ = nullptr;
};

}  // namespace

void blend(uint32_t* __restrict to, const uint32_t* __restrict from, Mask mask) {
  for (unsigned lane = 0; lane < lanes; ++lane) {
    to[lane] ^= (to[lane] ^ from[lane]) & -(mask >> lane & 1);
  }
}

void blend(uint64_t* __restrict to, const uint64_t* __restrict from, Mask mask) {
  for (uint64_t lane = 0; lane < lanes; ++lane) {
    to[lane] ^= (to[lane] ^ from[lane]) & -(uint64_t{mask} >> lane & 1);
  }
}

void run(const Kernel& kernel, const Launch& launch, const AddressSpace& memory,
         const Options& options, Counts& counts) {
  const Counts more = Executor(kernel, launch, memory, options).run();
  using Words = std::array<uint64_t, sizeof(Counts) / sizeof(uint64_t)>;
  auto sums = std::bit_cast<Words>(counts);
  for (size_t i = 0; i < sums.size(); ++i) sums[i] += std::bit_cast<Words>(more)[i];
  counts = std::bit_cast<Counts>(sums);
}

}  // namespace ptx

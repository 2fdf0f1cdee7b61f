#pragma once

#include <cstdint>
#include <span>

#include "cpu/device/loader.h"

namespace vitrify::cpu {

/// One kernel with its arguments.
struct Launch {
  KernelFunction function;
  void* const* buffers;
  int64_t tasks;
  bool joins_previous = false;  ///< Whether it need not wait for the launch before it.
};

/// Each thread's scratch memory: `bytes` apart, from `first` on.
struct Scratch {
  std::byte* first;
  int64_t bytes;
};

/// How far apart to put threads' scratch memory of `bytes` each. It leaves a gap, as a core that
/// streams through its own also fetches what follows, and takes those lines from their owner.
int64_t scratch_spacing(int64_t bytes);

/// Runs the launches one after another in a single parallel region, and returns the error word.
/// After a fault, only those start that join the launch which found it.
///
/// Each thread starts on its own run of a launch's tasks, where its data is likely to be near, then
/// takes from the others'. It waits for tasks to finish, never for a thread, so one that comes late
/// or loses its core holds up only the task that it has in hand.
/// If `seconds` has an entry for each launch, it gets how long each took, and none overlap.
uint32_t run_launches(std::span<const Launch> launches, const int64_t* sizes, Scratch scratch,
                      int threads, std::span<double> seconds = {});

}  // namespace vitrify::cpu

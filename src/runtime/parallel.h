#pragma once

#include <functional>

namespace vitrify::runtime {

/// How many threads to use when the caller names no number: `OMP_NUM_THREADS` if it is set, and
/// otherwise one for each core that affinity and a container's CPU quota allow. It is cheap enough
/// for every call.
int available_threads();

/// Calls `work(thread)` on up to `threads` threads at once, the caller's among them as thread 0,
/// and returns when all have returned. Fewer threads may turn up, so `work` must not wait for any
/// particular one. It must not throw.
///
/// The threads are those of the OpenMP runtime that the process has loaded, so that they are
/// PyTorch's own. Without one, or in a forked child, they come from a small pool.
void parallel(int threads, const std::function<void(int thread)>& work);

}  // namespace vitrify::runtime

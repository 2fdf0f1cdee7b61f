#pragma once

#include <functional>

namespace vitrify::cpu {

/// How many threads to use when the caller names no number: `OMP_NUM_THREADS` if it is set, and
/// otherwise one for each core that affinity and a container's CPU quota allow. It is cheap enough
/// for every call.
int available_threads();

/// How many threads to use when PyTorch uses `count`. That is `count`, unless it is too many for
/// this process and may be PyTorch's default, which takes no notice of a quota.
int threads_beside_pytorch(int count);

/// Calls `work(thread)` on up to `threads` threads at once, the caller's among them as thread 0,
/// and returns when all have returned. Fewer threads may turn up, so `work` must not wait for any
/// particular one. It must not throw.
///
/// The threads are those of the OpenMP runtime that the process has loaded, so that they are
/// PyTorch's own. They come from a small pool if there is no such runtime, if its team has another
/// size, or while other work keeps its threads from their cores.
void parallel(int threads, const std::function<void(int thread)>& work);

}  // namespace vitrify::cpu

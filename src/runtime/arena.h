#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/buffer.h"

namespace vitrify::runtime {

/// The steps in which an arena buffer holds something, both included.
struct Lifetime {
  int buffer;
  Extent bytes;
  int first_step;
  int last_step;
};

/// `uses` has the buffers of each step.
std::vector<Lifetime> find_lifetimes(std::span<const Buffer> buffers,
                                     std::span<const std::vector<int>> uses);

struct ArenaLayout {
  std::vector<int64_t> offsets;  ///< One for each lifetime, at the start of a cache line.
  std::vector<int64_t> rooms;    ///< The bytes that each may take.
  int64_t bytes = 0;
};

/// Places buffers, at the given sizes, so that no two that are alive together overlap.
///
/// `last`, if any, is the layout of the previous call, and is kept if it fits and wastes little. A
/// buffer that has just outgrown its room gets some to spare, as a KV cache grows in every call.
std::shared_ptr<const ArenaLayout> lay_out_arena(
    std::span<const Lifetime> lifetimes, std::span<const int64_t> sizes,
    const std::shared_ptr<const ArenaLayout>& last = nullptr);

}  // namespace vitrify::runtime

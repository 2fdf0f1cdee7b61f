#include "runtime/arena.h"

#include <algorithm>
#include <map>

#include "base/checked.h"
#include "graph/build.h"

namespace vitrify::runtime {

std::vector<Lifetime> find_lifetimes(std::span<const Buffer> buffers,
                                     std::span<const std::vector<int>> uses) {
  std::vector<Lifetime> lifetimes;
  std::map<int, size_t> positions;
  for (int step = 0; step < std::ssize(uses); ++step) {
    for (const int buffer : uses[step]) {
      if (buffers[buffer].kind != Buffer::Kind::Arena) continue;
      const auto [entry, is_new] = positions.emplace(buffer, lifetimes.size());
      if (is_new) lifetimes.push_back({buffer, buffers[buffer].bytes, step, step});
      lifetimes[entry->second].last_step = step;
    }
  }
  return lifetimes;
}

ArenaLayout lay_out_arena(std::span<const Lifetime> lifetimes, std::span<const int64_t> sizes) {
  std::vector<int64_t> bytes;
  int steps = 0;
  for (const Lifetime& lifetime : lifetimes) {
    bytes.push_back(checked::round_up(lifetime.bytes.evaluate(sizes), cache_line_bytes));
    steps = std::max(steps, lifetime.last_step + 1);
  }
  std::vector<int> order = build::all_axes(static_cast<int>(lifetimes.size()));
  std::ranges::stable_sort(order, std::greater(), [&](int i) { return bytes[i]; });

  // Largest first, each into the lowest gap among those placed that it meets.
  ArenaLayout layout{std::vector<int64_t>(lifetimes.size())};
  std::vector<std::vector<std::pair<int64_t, int64_t>>> taken_in_step(steps);
  for (const int i : order) {
    const std::span alive =
        std::span(taken_in_step).first(lifetimes[i].last_step + 1).subspan(lifetimes[i].first_step);
    std::vector<std::pair<int64_t, int64_t>> taken;
    for (const auto& ranges : alive) taken.insert(taken.end(), ranges.begin(), ranges.end());
    std::ranges::sort(taken);
    int64_t offset = 0;
    for (const auto& [begin, end] : taken) {
      if (begin - offset >= bytes[i]) break;
      offset = std::max(offset, end);
    }
    const int64_t end = checked::add(offset, bytes[i]);
    for (auto& ranges : alive) ranges.emplace_back(offset, end);
    layout.offsets[i] = offset;
    layout.bytes = std::max(layout.bytes, end);
  }
  return layout;
}

}  // namespace vitrify::runtime

#include "runtime/arena.h"

#include <algorithm>
#include <map>

#include "base/checked.h"
#include "graph/build.h"

namespace vitrify::runtime {
namespace {

/// An eighth more: a cache of a thousand tokens is then laid out once in a hundred calls.
int64_t with_spare(int64_t bytes) {
  return checked::round_up(checked::add(bytes, bytes / 8), cache_line_bytes);
}

std::vector<int64_t> needs_of(std::span<const Lifetime> lifetimes, std::span<const int64_t> sizes) {
  std::vector<int64_t> bytes;
  for (const Lifetime& lifetime : lifetimes) {
    bytes.push_back(checked::round_up(lifetime.bytes.evaluate(sizes), cache_line_bytes));
  }
  return bytes;
}

ArenaLayout place(std::span<const Lifetime> lifetimes, const std::vector<int64_t>& bytes) {
  int steps = 0;
  for (const Lifetime& lifetime : lifetimes) steps = std::max(steps, lifetime.last_step + 1);
  std::vector<int> order = build::all_axes(static_cast<int>(lifetimes.size()));
  std::ranges::stable_sort(order, std::greater(), [&](int i) { return bytes[i]; });

  // Largest first, each into the lowest gap among those placed that it meets.
  ArenaLayout layout{std::vector<int64_t>(lifetimes.size()), bytes};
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

}  // namespace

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

std::shared_ptr<const ArenaLayout> lay_out_arena(std::span<const Lifetime> lifetimes,
                                                 std::span<const int64_t> sizes,
                                                 const std::shared_ptr<const ArenaLayout>& last) {
  std::vector<int64_t> rooms = needs_of(lifetimes, sizes);
  bool fits = last != nullptr;
  for (size_t i = 0; last && i < rooms.size(); ++i) {
    const int64_t need = rooms[i];
    const int64_t room = last->rooms[i];
    const bool is_snug = need <= room && room <= with_spare(need);
    fits = fits && is_snug;
    if (is_snug) rooms[i] = room;
    if (room < need && need <= with_spare(room)) rooms[i] = with_spare(need);
  }
  return fits ? last : std::make_shared<const ArenaLayout>(place(lifetimes, rooms));
}

}  // namespace vitrify::runtime

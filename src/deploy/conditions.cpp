#include "deploy/conditions.h"

#include <fmt/core.h>

#include <algorithm>
#include <vector>

namespace vitrify::deploy {
namespace {

/// Far enough to show a pattern in any model's strides.
constexpr int64_t reach = 2048;
/// Fewer values would make a pattern of any two.
constexpr size_t least_in_pattern = 3;

}  // namespace

std::optional<std::string> describe_suitable(int64_t given, Range range,
                                             const std::function<bool(int64_t)>& suits) {
  std::vector<int64_t> sizes;
  for (int64_t size = std::max(given - reach, range.low);
       size <= std::min(given + reach, range.high); ++size) {
    if (suits(size)) sizes.push_back(size);
  }
  if (sizes.empty()) return std::nullopt;
  if (sizes.size() == 1) return std::to_string(sizes[0]);
  const int64_t step = sizes[1] - sizes[0];
  const auto is_uneven = [&](int64_t a, int64_t b) { return b - a != step; };
  const bool is_even = std::ranges::adjacent_find(sizes, is_uneven) == sizes.end();
  if (is_even && step == 1) {
    return given < sizes.front() ? fmt::format("at least {}", sizes.front())
                                 : fmt::format("at most {}", sizes.back());
  }
  const auto above =
      std::clamp(std::ranges::upper_bound(sizes, given), sizes.begin() + 1, sizes.end() - 1);
  const std::string nearest = fmt::format("such as {} or {}", above[-1], above[0]);
  if (!is_even || sizes.size() < least_in_pattern) return "a size " + nearest;
  const int64_t rest = sizes[0] % step;
  return fmt::format("{}a multiple of {}, {}", rest == 0 ? "" : fmt::format("{} more than ", rest),
                     step, nearest);
}

}  // namespace vitrify::deploy

#include "deploy/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <utility>
#include <vector>

#include "base/error.h"

namespace vitrify::deploy {
namespace {

/// The bytes of a tensor, as runs of equal length.
struct Footprint {
  explicit Footprint(const file::View& view)
      : begin(reinterpret_cast<intptr_t>(view.data)), run(size_in_bytes(view.dtype)) {
    std::vector<std::pair<int64_t, int64_t>> axes;
    for (size_t axis = 0; const int64_t step : view.steps()) {
      const int64_t size = view.shape[axis++];
      if (step < 0) begin += step * (size - 1);
      if (step != 0 && size > 1) axes.emplace_back(std::abs(step), size);
    }
    std::ranges::sort(axes);
    for (const auto& [step, size] : axes) {
      if (step <= run) {
        run += step * (size - 1);
      } else {
        repeats.emplace_back(step, size);
      }
    }
    end = begin + run;
    for (const auto& [step, size] : repeats) end += step * (size - 1);
  }

  /// Of the runs, ascending.
  std::vector<intptr_t> starts() const {
    std::vector<intptr_t> all{begin};
    for (const auto& [step, size] : repeats) {
      const size_t inner = all.size();
      for (size_t i = 0; i < inner * (size - 1); ++i) all.push_back(all[i] + step);
    }
    std::ranges::sort(all);
    return all;
  }

  intptr_t begin;
  intptr_t end = 0;
  int64_t run;
  std::vector<std::pair<int64_t, int64_t>> repeats;  ///< Each a step and a count.
};

/// Tensors may interleave, as the keys and the values in one cache do.
bool share_bytes(const Footprint& a, const Footprint& b) {
  if (a.end <= b.begin || b.end <= a.begin) return false;
  const std::vector<intptr_t> starts = b.starts();
  return std::ranges::any_of(a.starts(), [&](intptr_t start) {
    const auto next = std::ranges::upper_bound(starts, start - b.run);
    return next != starts.end() && *next < start + a.run;
  });
}

}  // namespace

void require_apart(const Signature& signature, std::span<const file::View> inputs) {
  const std::vector<Port>& ports = signature.inputs();
  if (std::ranges::none_of(ports, &Port::is_written)) return;
  std::vector<std::optional<Footprint>> all(inputs.size());
  for (size_t i = 0; i < all.size(); ++i) {
    if (std::ranges::count(inputs[i].shape, 0) == 0) all[i].emplace(inputs[i]);
  }
  for (size_t i = 0; i < ports.size(); ++i) {
    for (size_t other = 0; ports[i].is_written && all[i] && other < ports.size(); ++other) {
      require(other == i || !all[other] || !share_bytes(*all[i], *all[other]),
              "the program writes to input '{}', which shares memory with input '{}'; pass a copy",
              ports[i].name, ports[other].name);
    }
  }
}

}  // namespace vitrify::deploy

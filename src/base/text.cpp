#include "base/text.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "base/error.h"

namespace vitrify {
namespace {

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replace = diagonal + (letter != to[i - 1]);
      diagonal = row[i];
      row[i] = std::min({replace, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string_view nearest(std::string_view word, std::span<const std::string_view> candidates) {
  expect(!candidates.empty(), "there is a candidate to be nearest");
  return std::ranges::min(candidates, {},
                          [&](std::string_view other) { return edit_distance(word, other); });
}

std::string indent(std::string_view text) {
  std::string result;
  for (const char letter : text) {
    if (result.empty() || result.back() == '\n') result += "  ";
    result += letter;
  }
  return result;
}

}  // namespace vitrify

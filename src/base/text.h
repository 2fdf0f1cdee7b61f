#pragma once

#include <span>
#include <string>
#include <string_view>

namespace vitrify {

/// Joins `print(item)` for each item.
template <typename Items, typename Print>
std::string join(const Items& items, std::string_view separator, Print print) {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    if (!first) text += separator;
    text += print(item);
    first = false;
  }
  return text;
}

/// The candidate that takes the fewest edits to reach from `word`, for "did you mean".
std::string_view nearest(std::string_view word, std::span<const std::string_view> candidates);

/// Moves each line of `text` two spaces to the right.
std::string indent(std::string_view text);

}  // namespace vitrify

#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

/// Text is valid UTF-8 throughout, unless a function says otherwise.
namespace vitrify::text {

bool is_utf8(std::string_view bytes);
/// With U+FFFD for each sequence that is not valid.
std::string repair_utf8(std::string_view bytes);
/// The bytes of the character that `text` starts with.
size_t first_length(std::string_view text);
std::vector<std::string_view> characters(std::string_view text);
std::string to_utf8(char32_t character);

std::string lowercase(std::string_view text);
/// `form` is "NFC", "NFD", "NFKC" or "NFKD".
std::string normalize(std::string_view text, std::string_view form);

std::string replace_all(std::string_view text, std::string_view old, std::string_view with);

/// A regular expression that knows Unicode's classes. Any number of threads may use it at once.
class Pattern {
 public:
  explicit Pattern(std::string_view source, bool is_literal = false);

  struct Part {
    std::string_view text;
    bool matches;
  };
  /// All of the text, as the matches and what lies between them. No part is empty.
  std::vector<Part> parts(std::string_view text) const;
  std::string replace(std::string_view text,
                      const std::function<std::string(std::string_view)>& with) const;
  std::string replace(std::string_view text, const std::string& with) const {
    return replace(text, [&](std::string_view) { return with; });
  }

 private:
  std::shared_ptr<void> code_;
};

}  // namespace vitrify::text

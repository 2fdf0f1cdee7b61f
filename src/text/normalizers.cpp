#include <cstring>
#include <optional>

#include "text/components.h"

namespace vitrify::text {
namespace {

using file::as_text;
using file::member;
using file::require_of_file;

Normalizer in_turn(std::vector<Normalizer> steps) {
  return [steps = std::move(steps)](std::string_view given) {
    std::string text(given);
    for (const Normalizer& step : steps) text = step(text);
    return text;
  };
}

Normalizer replacing(Pattern pattern, std::string with) {
  return [pattern = std::move(pattern), with = std::move(with)](std::string_view text) {
    return pattern.replace(text, with);
  };
}

Normalizer to_form(std::string form) {
  return [form = std::move(form)](std::string_view text) { return normalize(text, form); };
}

Normalizer read_bert(const Json& json) {
  std::vector<Normalizer> steps;
  if (flag(json, "clean_text")) {
    steps.push_back(replacing(Pattern(R"((?![\t\n\r])[\p{Cc}\p{Cf}\p{Co}\x{FFFD}])"), ""));
    steps.push_back(replacing(Pattern(R"(\s)"), " "));
  }
  if (flag(json, "handle_chinese_chars")) {
    const Pattern han(R"([\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}\x{20000}-\x{2A6DF})"
                      R"(\x{2A700}-\x{2B81F}\x{2B920}-\x{2CEAF}\x{2F800}-\x{2FA1F}])");
    steps.emplace_back([han](std::string_view text) {
      return han.replace(text, [](std::string_view each) { return ' ' + std::string(each) + ' '; });
    });
  }
  if (flag(json, "strip_accents", flag(json, "lowercase"))) {
    steps.push_back(to_form("NFD"));
    steps.push_back(replacing(Pattern(R"(\p{Mn})"), ""));
  }
  if (flag(json, "lowercase")) steps.emplace_back(lowercase);
  return in_turn(std::move(steps));
}

std::string from_base64(std::string_view text) {
  constexpr std::string_view digits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  uint32_t held = 0;
  for (int bits = 0; const char digit : text.substr(0, text.find('='))) {
    const size_t value = digits.find(digit);
    require_of_file(value != std::string_view::npos, "a table of characters is not base64");
    held = held << 6 | static_cast<uint32_t>(value);
    bits += 6;
    if (bits < 8) continue;
    bits -= 8;
    bytes += static_cast<char>(held >> bits);
  }
  return bytes;
}

/// SentencePiece's replacements: the size of a double-array trie, that trie, and the strings to
/// which its leaves point.
class CharacterMap {
 public:
  explicit CharacterMap(const std::string& bytes) {
    uint32_t size = 0;
    require_of_file(bytes.size() >= sizeof size, "a table of characters is cut short");
    std::memcpy(&size, bytes.data(), sizeof size);
    require_of_file(size >= sizeof size && size <= bytes.size() - sizeof size,
                    "a table of characters is cut short");
    units_.resize(size / sizeof size);
    std::memcpy(units_.data(), bytes.data() + sizeof size, units_.size() * sizeof size);
    strings_ = bytes.substr(sizeof size + size);
  }

  std::string operator()(std::string_view text) const {
    // As Hugging Face's library has it, a longer grapheme is never replaced whole.
    constexpr size_t longest_grapheme = 5;
    return graphemes_.replace(text, [&](std::string_view grapheme) {
      const auto whole = grapheme.size() <= longest_grapheme ? find(grapheme) : std::nullopt;
      if (whole) return std::string(*whole);
      std::string result;
      for (const std::string_view each : characters(grapheme)) result += find(each).value_or(each);
      return result;
    });
  }

 private:
  uint32_t unit(size_t position) const { return position < units_.size() ? units_[position] : ~0U; }
  static size_t offset(uint32_t unit) { return size_t{unit >> 10} << ((unit & 0x200) >> 6); }

  /// What replaces the shortest prefix that has a replacement.
  std::optional<std::string_view> find(std::string_view key) const {
    size_t node = offset(unit(0));
    for (const uint8_t byte : key) {
      const uint32_t own = unit(node ^= byte);
      if (byte == 0 || (own & 0x800000ff) != byte) break;
      node ^= offset(own);
      const size_t start = unit(node) & 0x7fffffff;
      if ((own & 0x100) != 0 && start < strings_.size()) return strings_.c_str() + start;
    }
    return std::nullopt;
  }

  std::vector<uint32_t> units_;
  std::string strings_;
  Pattern graphemes_{R"(\X)"};
};

}  // namespace

Normalizer read_normalizer(const Json& json) {
  if (json.is_null()) return in_turn({});
  const std::string& kind = kind_of(json);
  if (kind == "NFC" || kind == "NFD" || kind == "NFKC" || kind == "NFKD") return to_form(kind);
  if (kind == "Lowercase") return lowercase;
  if (kind == "StripAccents") return replacing(Pattern(R"(\p{M})"), "");
  if (kind == "Replace") return replacing(read_pattern(json), as_text(member(json, "content")));
  if (kind == "BertNormalizer") return read_bert(json);
  if (kind == "Precompiled")
    return CharacterMap(from_base64(as_text(member(json, "precompiled_charsmap"))));
  if (kind == "Prepend") {
    return [mark = as_text(member(json, "prepend"))](std::string_view text) {
      return text.empty() ? "" : mark + std::string(text);
    };
  }
  std::vector<Normalizer> steps;
  if (kind == "Strip") {
    if (flag(json, "strip_left")) steps.push_back(replacing(Pattern(R"(\A\s+)"), ""));
    if (flag(json, "strip_right")) steps.push_back(replacing(Pattern(R"((?<!\s)\s++\z)"), ""));
  } else if (kind == "Sequence") {
    for (const Json& step : file::as_list(member(json, "normalizers")))
      steps.push_back(read_normalizer(step));
  } else {
    refuse_kind("normalizer", json);
  }
  return in_turn(std::move(steps));
}

}  // namespace vitrify::text

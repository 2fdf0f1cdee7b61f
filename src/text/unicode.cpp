#include "text/unicode.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <utf8proc.h>

#include <array>
#include <cstdlib>

#include "base/error.h"

namespace vitrify::text {
namespace {

const uint8_t* bytes_of(std::string_view text) {
  return reinterpret_cast<const uint8_t*>(text.data());
}

/// The length of the first character, or a negative number if it is not valid.
ptrdiff_t decode(std::string_view text, int32_t& character) {
  return utf8proc_iterate(bytes_of(text), std::ssize(text), &character);
}

/// How many bytes of a sequence that is not valid could have begun a valid one: 1 at least.
size_t invalid_length(std::string_view bytes) {
  size_t length = 1;
  for (int32_t ignored = 0; length < std::min<size_t>(bytes.size(), 3); ++length) {
    if (decode(std::string(bytes.substr(0, length + 1)) + "\x80\x80", ignored) < 0) break;
  }
  return length;
}

std::string describe_error(int code) {
  std::array<uint8_t, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

}  // namespace

std::string repair_utf8(std::string_view bytes) {
  std::string text;
  for (int32_t character = 0; !bytes.empty();) {
    const ptrdiff_t length = decode(bytes, character);
    text += length < 0 ? "\uFFFD" : bytes.substr(0, length);
    bytes.remove_prefix(length < 0 ? invalid_length(bytes) : length);
  }
  return text;
}

bool is_utf8(std::string_view bytes) { return repair_utf8(bytes) == bytes; }

size_t first_length(std::string_view text) {
  int32_t character = 0;
  return std::max<ptrdiff_t>(decode(text, character), 1);
}

std::vector<std::string_view> characters(std::string_view text) {
  std::vector<std::string_view> all;
  while (!text.empty())
    text.remove_prefix(all.emplace_back(text.substr(0, first_length(text))).size());
  return all;
}

std::string to_utf8(char32_t character) {
  std::array<uint8_t, 4> bytes{};
  const ptrdiff_t length = utf8proc_encode_char(static_cast<int32_t>(character), bytes.data());
  return {bytes.begin(), bytes.begin() + length};
}

std::string lowercase(std::string_view text) {
  std::string lower;
  for (const std::string_view each : characters(text)) {
    int32_t character = 0;
    decode(each, character);
    // The only letter whose lower case is two characters.
    lower += each == "\u0130" ? "i\u0307" : to_utf8(utf8proc_tolower(character));
  }
  return lower;
}

std::string normalize(std::string_view text, std::string_view form) {
  const int options = (form.ends_with('C') ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                      (form.starts_with("NFK") ? UTF8PROC_COMPAT : 0);
  uint8_t* result = nullptr;
  // NOLINTNEXTLINE(*EnumCastOutOfRange): its values are flags
  const ptrdiff_t length = utf8proc_map(bytes_of(text), std::ssize(text), &result,
                                        static_cast<utf8proc_option_t>(options));
  const std::unique_ptr<uint8_t, void (*)(void*)> owner(result, std::free);
  if (length < 0)
    fail(ErrorKind::Invalid, "the text cannot be normalized: {}", utf8proc_errmsg(length));
  return {result, result + length};
}

std::string replace_all(std::string_view text, std::string_view old, std::string_view with) {
  std::string result;
  for (size_t at = 0; !old.empty() && (at = text.find(old)) != std::string_view::npos;) {
    result.append(text.substr(0, at)).append(with);
    text.remove_prefix(at + old.size());
  }
  return result.append(text);
}

Pattern::Pattern(std::string_view source, bool is_literal) {
  int error = 0;
  size_t position = 0;
  // `\C` could split a character.
  const uint32_t options = is_literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C;
  pcre2_code* code = pcre2_compile(bytes_of(source), source.size(), options | PCRE2_UTF, &error,
                                   &position, nullptr);
  require(code != nullptr, "a pattern is not valid at character {}: {}", position,
          describe_error(error));
  code_.reset(code, pcre2_code_free);
}

std::vector<Pattern::Part> Pattern::parts(std::string_view text) const {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  if (!match) throw std::bad_alloc();
  std::vector<Part> all;
  size_t start = 0;
  for (uint32_t options = PCRE2_NOTEMPTY; start < text.size(); options |= PCRE2_NO_UTF_CHECK) {
    const int result = pcre2_match(static_cast<const pcre2_code*>(code_.get()), bytes_of(text),
                                   text.size(), start, options, match.get(), nullptr);
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0)
      fail(ErrorKind::Invalid, "the text cannot be split: {}", describe_error(result));
    const size_t* span = pcre2_get_ovector_pointer(match.get());
    if (span[0] > start) all.push_back({text.substr(start, span[0] - start), false});
    all.push_back({text.substr(span[0], span[1] - span[0]), true});
    start = span[1];
  }
  if (start < text.size()) all.push_back({text.substr(start), false});
  return all;
}

std::string Pattern::replace(std::string_view text,
                             const std::function<std::string(std::string_view)>& with) const {
  std::string result;
  for (const auto& [part, matches] : parts(text))
    result += matches ? with(part) : std::string(part);
  return result;
}

}  // namespace vitrify::text

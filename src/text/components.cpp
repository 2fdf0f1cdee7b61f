#include "text/components.h"

namespace vitrify::text {

const std::string& kind_of(const Json& json) { return file::as_text(file::member(json, "type")); }

void refuse_kind(std::string_view step, const Json& json) {
  fail(ErrorKind::Unsupported, "its {} is of the kind {}, which Vitrify lacks", step,
       file::in_quotes(kind_of(json)));
}

bool flag(const Json& json, const char* key, bool otherwise) {
  return json.contains(key) && !json[key].is_null() ? file::as_bool(json[key]) : otherwise;
}

std::string text_or_empty(const Json& json, const char* key) {
  return json.contains(key) && !json[key].is_null() ? file::as_text(json[key]) : "";
}

Pattern read_pattern(const Json& json) {
  const Json& pattern = file::member(json, "pattern");
  const bool is_literal = pattern.contains("String");
  return Pattern(file::as_text(file::member(pattern, is_literal ? "String" : "Regex")), is_literal);
}

const std::vector<std::string>& byte_characters() {
  static const std::vector<std::string> all = [] {
    std::vector<std::string> characters;
    for (char32_t byte = 0, spare = 256; byte < 256; ++byte) {
      const bool is_printable = (byte > ' ' && byte <= '~') || (byte > 0xa0 && byte != 0xad);
      characters.push_back(to_utf8(is_printable ? byte : spare++));
    }
    return characters;
  }();
  return all;
}

std::string prepend_scheme(const Json& json) {
  if (json.contains("prepend_scheme")) return file::as_text(json["prepend_scheme"]);
  return flag(json, "add_prefix_space", true) ? "always" : "never";
}

}  // namespace vitrify::text

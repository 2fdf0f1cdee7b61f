#include "file/json.h"

#include "file/limits.h"

namespace vitrify::file {
namespace {

/// The parser needs no stack, but what reads its result does.
void check_depth(std::string_view text) {
  int depth = 0;
  bool is_in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (is_in_string) {
      if (c == '\\') ++i;
      is_in_string = c != '"';
    } else if (c == '"') {
      is_in_string = true;
    } else if (c == '[' || c == '{') {
      require_of_file(++depth <= limits::json_depth, "JSON is nested past the limit of {} levels",
                      limits::json_depth);
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
}

void expect_kind(bool is_right, const Json& json, std::string_view kind) {
  require_of_file(is_right, "expected {}, not JSON's {}", kind, json.type_name());
}

}  // namespace

Json parse_json(std::string_view text) {
  check_depth(text);
  Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  // The parser takes a zero byte for the end.
  const bool is_whole = text.find('\0') == std::string_view::npos;
  require_of_file(!json.is_discarded() && is_whole, "its JSON is malformed");
  return json;
}

std::string print_json(const Json& json) {
  try {
    return json.dump();
  } catch (const Json::type_error&) {
    fail(ErrorKind::Invalid, "a name is not valid UTF-8");
  }
}

const Json& member(const Json& object, const char* key) {
  const auto found = as_object(object).find(key);
  require_of_file(found != as_object(object).end(), "'{}' is missing", key);
  return found->second;
}

const Json::object_t& as_object(const Json& json) {
  expect_kind(json.is_object(), json, "an object");
  return json.get_ref<const Json::object_t&>();
}

const Json::array_t& as_list(const Json& json, size_t most) {
  expect_kind(json.is_array(), json, "a list");
  require_of_file(json.size() <= most, "a list of {} is past the limit of {}", json.size(), most);
  return json.get_ref<const Json::array_t&>();
}

const std::string& as_text(const Json& json) {
  expect_kind(json.is_string(), json, "a string");
  return json.get_ref<const std::string&>();
}

bool as_bool(const Json& json) {
  expect_kind(json.is_boolean(), json, "true or false");
  return json.get<bool>();
}

int64_t as_integer(const Json& json, int64_t least, int64_t most) {
  expect_kind(json.is_number_integer(), json, "an integer");
  const bool fits = !json.is_number_unsigned() || json.get<uint64_t>() <= INT64_MAX;
  const auto value = json.get<int64_t>();
  if (fits && least <= value && value <= most) return value;
  fail(ErrorKind::BadFile, "{} is outside the limits of {} and {}", json.dump(), least, most);
}

DType as_dtype(const Json& json) {
  const std::optional<DType> dtype = dtype_named(as_text(json));
  if (!dtype) fail(ErrorKind::BadFile, "there is no dtype {}", in_quotes(as_text(json)));
  return *dtype;
}

std::string in_quotes(std::string_view text) {
  constexpr size_t longest = 200;
  const std::string plain =
      Json(text.substr(0, longest))
          .dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
  return fmt::format("'{}{}'", plain.substr(1, plain.size() - 2),
                     text.size() > longest ? "..." : "");
}

}  // namespace vitrify::file

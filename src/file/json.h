#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "base/dtype.h"
#include "base/error.h"

/// JSON from a stranger. What is missing, or of another kind than was asked for, throws `BadFile`.
namespace vitrify::file {

using Json = nlohmann::json;

template <typename... Args>
void require_of_file(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) fail(ErrorKind::BadFile, format, std::forward<Args>(args)...);
}

/// Gives what `read` does. If that throws, the error becomes `BadFile`, and names `place()`.
template <typename Place, typename Read>
auto within(Place place, Read read) {
  try {
    return read();
  } catch (const Error& error) {
    fail(ErrorKind::BadFile, "{}: {}", place(), error.what());
  }
}

Json parse_json(std::string_view text);
std::string print_json(const Json& json);

const Json& member(const Json& object, const char* key);
const Json::object_t& as_object(const Json& json);
const Json::array_t& as_list(const Json& json, size_t most = SIZE_MAX);
const std::string& as_text(const Json& json);
bool as_bool(const Json& json);
int64_t as_integer(const Json& json, int64_t least = INT64_MIN, int64_t most = INT64_MAX);
DType as_dtype(const Json& json);

/// Text from a file, short and plain enough for a message.
std::string in_quotes(std::string_view text);

}  // namespace vitrify::file

#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace vitrify {

enum class ErrorKind {
  Invalid,         ///< The caller's input is malformed.
  Unsupported,     ///< The input is valid, but Vitrify cannot compile it.
  IndexRange,      ///< An index read from a tensor was out of range.
  DivisionByZero,  ///< An integer was divided by zero.
  Internal,        ///< A fault in Vitrify.
};

/// The only exception that Vitrify throws, besides `std::bad_alloc`.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

template <typename... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(kind, fmt::format(format, std::forward<Args>(args)...));
}

/// Refuses malformed input.
template <typename... Args>
void require(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) fail(ErrorKind::Invalid, format, std::forward<Args>(args)...);
}

/// States an invariant of the compiler. It throws, so that the caller can fall back.
inline void expect(bool condition, const char* invariant) {
  if (!condition) fail(ErrorKind::Internal, "internal error: expected that {}", invariant);
}

}  // namespace vitrify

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
  BadFile,         ///< A file is damaged, foreign, newer, or past a limit.
  System,          ///< The operating system refused, as for a missing file or a full disk.
  Device,          ///< A GPU, or its driver, is missing, too old or has failed.
  Interrupted,     ///< The caller asked for the work to end.
  Internal,        ///< A fault in Vitrify.
};

/// The only exception that Vitrify throws, besides `std::bad_alloc`.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message, int number = 0)
      : std::runtime_error(message), kind_(kind), number_(number) {}
  ErrorKind kind() const { return kind_; }
  /// The `errno` of a `System` error.
  int number() const { return number_; }

 private:
  ErrorKind kind_;
  int number_;
};

/// Out of line, since formatting takes most of a small file's time to compile.
[[noreturn]] void fail_with(ErrorKind kind, fmt::string_view format, fmt::format_args args);

template <typename... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> format, Args&&... args) {
  fail_with(kind, format, fmt::make_format_args(args...));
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

#pragma once

#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

/// What is fuzzed. libFuzzer drives these in fuzzer.cpp, and a fixed seed does in fuzz_test.cpp.
namespace vitrify::fuzz {

using Random = std::mt19937_64;

/// A broken promise that did not crash by itself.
struct Finding : std::logic_error {
  using std::logic_error::logic_error;
};

inline void promise(bool is_kept, const char* what) {
  if (!is_kept) throw Finding(std::string("it is not so that ") + what);
}

/// How far an input got.
enum class Outcome : uint8_t { Refused, Read, Compiled, Ran };

struct Subject {
  std::string_view name;
  /// Whatever this throws is a finding.
  Outcome (*attempt)(std::string_view input);
  std::vector<std::string> (*seeds)();
  /// Knows the form of an input, and mostly keeps to it.
  std::string (*mutate)(std::string_view input, Random& random);
};

std::span<const Subject> subjects();

}  // namespace vitrify::fuzz

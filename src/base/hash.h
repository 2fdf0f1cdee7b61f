#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace vitrify {

/// A 128-bit content hash: wide enough to stand for the content in a cache.
struct Digest {
  uint64_t high = 0;
  uint64_t low = 0;

  std::string to_string() const;
  auto operator<=>(const Digest&) const = default;
};

Digest digest(std::string_view bytes);

/// A quick 64-bit hash. Pass one call's result as the next one's seed to chain them.
uint64_t hash_bytes(const void* data, size_t size, uint64_t seed = 0);

}  // namespace vitrify

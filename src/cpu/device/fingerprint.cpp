#include "cpu/device/fingerprint.h"

#include <cstring>

#include "base/hash.h"

namespace vitrify::cpu {
namespace {

/// Biases and norms up to this size are hashed whole, at about a tenth of a microsecond a kilobyte.
constexpr size_t largest_hashed_whole = 4096;

}  // namespace

std::array<size_t, samples> sampled_positions(size_t bytes) {
  std::array<size_t, samples> positions{};
  for (size_t i = 0; i < samples; ++i) positions[i] = (bytes - sample_bytes) * i / (samples - 1);
  return positions;
}

uint64_t fingerprint(const void* data, size_t bytes) {
  if (bytes <= largest_hashed_whole) return hash_bytes(data, bytes);
  std::array<std::byte, samples * sample_bytes> sampled{};
  for (size_t i = 0; const size_t position : sampled_positions(bytes)) {
    std::memcpy(&sampled[i++ * sample_bytes], static_cast<const std::byte*>(data) + position,
                sample_bytes);
  }
  return hash_bytes(sampled.data(), sampled.size());
}

}  // namespace vitrify::cpu

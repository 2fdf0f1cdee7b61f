#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace vitrify::cpu {

/// Each sample of a large weight is a cache miss on every call.
constexpr size_t samples = 16;
constexpr size_t sample_bytes = 16;

/// Where each sample of a large weight starts.
std::array<size_t, samples> sampled_positions(size_t bytes);

/// A cheap hash of a weight's contents, which notices a write that left no other trace: all of a
/// small weight, and evenly spread samples of a large one.
uint64_t fingerprint(const void* data, size_t bytes);

}  // namespace vitrify::cpu

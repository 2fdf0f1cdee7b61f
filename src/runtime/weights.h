#pragma once

#include <array>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "base/hash.h"
#include "runtime/memory.h"

/// The store of prepared weights, shared by all programs. An entry is keyed by its recipe and by
/// the addresses of its sources, so all graphs of a model share it, and each instance has its own.
namespace vitrify::runtime {

/// Each sample of a large weight is a cache miss on every call.
constexpr size_t samples = 16;
constexpr size_t sample_bytes = 16;

/// Where each sample of a large weight starts.
std::array<size_t, samples> sampled_positions(size_t bytes);

/// A cheap hash of a weight's contents, which notices a write that left no other trace: all of a
/// small weight, and evenly spread samples of a large one.
uint64_t fingerprint(const void* data, size_t bytes);

struct WeightKey {
  Digest recipe;
  std::vector<const void*> sources;
  auto operator<=>(const WeightKey&) const = default;
};

/// The weight for `key`. If there is none with this `stamp`, which stands for the state of the
/// sources, the old one is dropped and `prepare` makes another. Weights are made one at a time, and
/// one that is in use outlives its entry.
std::shared_ptr<const Block> find_or_prepare(
    const WeightKey& key, uint64_t stamp,
    const std::function<std::shared_ptr<const Block>()>& prepare);

using WeightSet = std::vector<std::shared_ptr<const Block>>;

/// All the prepared weights of a call, whose recipes, sources and stamps `key` stands for. What
/// `collect` gives is remembered until any weight is dropped, so most calls make one look-up.
std::shared_ptr<const WeightSet> find_or_collect(const Digest& key,
                                                 const std::function<WeightSet()>& collect);

/// Drops what was prepared from weights that start in `[begin, begin + bytes)`.
void forget_weights(const void* begin, size_t bytes);

/// The memory that prepared weights take, in the whole process.
size_t prepared_bytes();

}  // namespace vitrify::runtime

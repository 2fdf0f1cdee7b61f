#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "base/hash.h"
#include "runtime/device.h"

/// The store of prepared weights, shared by all programs. An entry is keyed by its transform and by
/// the addresses of its sources, so all graphs of a model share it, and each instance has its own.
namespace vitrify::runtime {

struct WeightKey {
  Digest transform;
  std::vector<const void*> sources;
  auto operator<=>(const WeightKey&) const = default;
};

/// The weight for `key`. If there is none with this `stamp`, which stands for the state of the
/// sources, the old one is dropped and `prepare` makes another. Weights are made one at a time, and
/// one that is in use outlives its entry.
std::shared_ptr<const Memory> find_or_prepare(
    const WeightKey& key, uint64_t stamp,
    const std::function<std::shared_ptr<const Memory>()>& prepare);

using PreparedWeights = std::vector<std::shared_ptr<const Memory>>;

/// All the prepared weights of a call, whose transforms, sources and stamps `key` stands for. What
/// `collect` gives is remembered until any weight is dropped, so most calls make one look-up.
std::shared_ptr<const PreparedWeights> find_or_collect(
    const Digest& key, const std::function<PreparedWeights()>& collect);

/// Drops what was prepared from weights that start in `[begin, begin + bytes)`.
void forget_weights(const void* begin, size_t bytes);

/// The memory that prepared weights take, in the whole process.
size_t prepared_bytes();

}  // namespace vitrify::runtime

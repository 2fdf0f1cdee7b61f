#include "runtime/weights.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "base/fork.h"

namespace vitrify::runtime {
namespace {

/// Biases and norms up to this size are hashed whole, at about a tenth of a microsecond a kilobyte.
constexpr size_t largest_hashed_whole = 4096;

struct Entry {
  uint64_t stamp;
  std::shared_ptr<const Block> block;
};

struct Store {
  AbandonableMutex preparing;  ///< Taken before `mutex`, never after.
  BriefMutex mutex;
  std::map<WeightKey, Entry> entries;
  std::map<const void*, std::set<WeightKey>> by_source;
  std::map<Digest, std::shared_ptr<const WeightSet>> sets;
  uint64_t erasures = 0;

  void erase(const WeightKey& key) {
    ++erasures;
    sets.clear();
    entries.erase(key);
    for (const void* source : key.sources) {
      const auto keys = by_source.find(source);
      if (keys == by_source.end()) continue;
      keys->second.erase(key);
      if (keys->second.empty()) by_source.erase(keys);
    }
  }
};

/// Never destroyed, as tensors may die after the static objects.
Store& store = *new Store;

std::shared_ptr<const Block> find_current(const WeightKey& key, uint64_t stamp) {
  const std::scoped_lock lock(store.mutex);
  const auto entry = store.entries.find(key);
  if (entry == store.entries.end()) return nullptr;
  if (entry->second.stamp == stamp) return entry->second.block;
  store.erase(key);
  return nullptr;
}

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

std::shared_ptr<const Block> find_or_prepare(
    const WeightKey& key, uint64_t stamp,
    const std::function<std::shared_ptr<const Block>()>& prepare) {
  if (auto block = find_current(key, stamp)) return block;
  const std::scoped_lock one_at_a_time(store.preparing);
  if (auto block = find_current(key, stamp)) return block;
  std::shared_ptr<const Block> block = prepare();
  const std::scoped_lock lock(store.mutex);
  store.entries[key] = {stamp, block};
  for (const void* source : key.sources) store.by_source[source].insert(key);
  return block;
}

std::shared_ptr<const WeightSet> find_or_collect(const Digest& key,
                                                 const std::function<WeightSet()>& collect) {
  std::unique_lock lock(store.mutex);
  if (const auto known = store.sets.find(key); known != store.sets.end()) return known->second;
  const uint64_t erasures = store.erasures;
  lock.unlock();
  auto set = std::make_shared<const WeightSet>(collect());
  lock.lock();
  if (store.erasures == erasures) store.sets[key] = set;
  return set;
}

void forget_weights(const void* begin, size_t bytes) {
  const void* end = static_cast<const std::byte*>(begin) + std::max<size_t>(bytes, 1);
  const std::scoped_lock lock(store.mutex);
  auto& by_source = store.by_source;
  for (auto keys = by_source.lower_bound(begin); keys != by_source.end() && keys->first < end;
       keys = by_source.lower_bound(begin)) {
    const WeightKey key = *keys->second.begin();
    store.erase(key);
  }
}

size_t prepared_bytes() {
  const std::scoped_lock lock(store.mutex);
  size_t total = 0;
  for (const auto& [key, entry] : store.entries) total += entry.block->size();
  return total;
}

}  // namespace vitrify::runtime

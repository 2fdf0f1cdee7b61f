#include "runtime/weights.h"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <set>

#include "base/fork.h"

namespace vitrify::runtime {
namespace {

struct Entry {
  uint64_t stamp;
  std::shared_ptr<const Memory> block;
};

struct Store {
  AbandonableMutex preparing;  ///< Taken before `mutex`, never after.
  BriefMutex mutex;
  std::map<WeightKey, Entry> entries;
  std::map<const void*, std::set<WeightKey>> by_source;
  std::map<Digest, std::shared_ptr<const PreparedWeights>> sets;
  uint64_t erasures = 0;

  /// Freeing a device's memory may wait for the host's lock, so the caller drops the result only
  /// after it has released `mutex`.
  [[nodiscard]] std::shared_ptr<const Memory> erase(const WeightKey& key) {
    ++erasures;
    sets.clear();
    std::shared_ptr<const Memory> block = std::move(entries.extract(key).mapped().block);
    for (const void* source : key.sources) {
      const auto keys = by_source.find(source);
      if (keys == by_source.end()) continue;
      keys->second.erase(key);
      if (keys->second.empty()) by_source.erase(keys);
    }
    return block;
  }
};

/// Never destroyed, as tensors may die after the static objects.
Store& store = *new Store;

std::shared_ptr<const Memory> find_current(const WeightKey& key, uint64_t stamp) {
  std::shared_ptr<const Memory> stale;
  const std::scoped_lock lock(store.mutex);
  const auto entry = store.entries.find(key);
  if (entry == store.entries.end()) return nullptr;
  if (entry->second.stamp == stamp) return entry->second.block;
  stale = store.erase(key);
  return nullptr;
}

}  // namespace

std::shared_ptr<const Memory> find_or_prepare(
    const WeightKey& key, uint64_t stamp,
    const std::function<std::shared_ptr<const Memory>()>& prepare) {
  if (auto block = find_current(key, stamp)) return block;
  const std::scoped_lock one_at_a_time(store.preparing);
  if (auto block = find_current(key, stamp)) return block;
  std::shared_ptr<const Memory> block = prepare();
  const std::scoped_lock lock(store.mutex);
  store.entries[key] = {stamp, block};
  for (const void* source : key.sources) store.by_source[source].insert(key);
  return block;
}

std::shared_ptr<const PreparedWeights> find_or_collect(
    const Digest& key, const std::function<PreparedWeights()>& collect) {
  std::unique_lock lock(store.mutex);
  if (const auto known = store.sets.find(key); known != store.sets.end()) return known->second;
  const uint64_t erasures = store.erasures;
  lock.unlock();
  auto set = std::make_shared<const PreparedWeights>(collect());
  lock.lock();
  if (store.erasures == erasures) store.sets.emplace(key, set);
  lock.unlock();
  return set;
}

void forget_weights(const void* begin, size_t bytes) {
  const void* end = static_cast<const std::byte*>(begin) + std::max<size_t>(bytes, 1);
  PreparedWeights dropped;
  const std::scoped_lock lock(store.mutex);
  auto& by_source = store.by_source;
  for (auto keys = by_source.lower_bound(begin); keys != by_source.end() && keys->first < end;
       keys = by_source.lower_bound(begin)) {
    const WeightKey key = *keys->second.begin();
    dropped.push_back(store.erase(key));
  }
}

size_t prepared_bytes() {
  const std::scoped_lock lock(store.mutex);
  size_t total = 0;
  for (const auto& [key, entry] : store.entries) total += entry.block->size();
  return total;
}

}  // namespace vitrify::runtime

#include "cpu/device/sorting.h"

#include <algorithm>

namespace vitrify::cpu {
namespace {

/// A heap pays if no more than one item in this many is wanted.
constexpr int64_t heap_ratio = 64;

constexpr auto by_key = [](const SortItem& a, const SortItem& b) { return a.key < b.key; };

void select(SortItem* items, int64_t count, int64_t wanted, bool sorted, const auto& before) {
  if (wanted == 0) return;
  if (wanted * heap_ratio <= count) {
    std::partial_sort(items, items + wanted, items + count, before);
    return;
  }
  SortItem* last = items + wanted - 1;
  std::nth_element(items, last, items + count, before);
  if (sorted) std::sort(items, last, before);
}

}  // namespace

void sort_stably(SortItem* items, int64_t count, int64_t wanted) {
  select(items, count, wanted, true, [](const SortItem& a, const SortItem& b) {
    return a.key < b.key || (a.key == b.key && a.position < b.position);
  });
}

void sort_by_key(SortItem* items, int64_t count) { std::sort(items, items + count, by_key); }

void select_least(SortItem* items, int64_t count, int64_t wanted, int64_t sorted) {
  select(items, count, wanted, sorted != 0, by_key);
}

}  // namespace vitrify::cpu

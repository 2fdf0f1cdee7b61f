#pragma once

#include <cstdint>

/// The routines that sorting kernels call. Each moves the `wanted` least of `count` items to the
/// front.
namespace vitrify::cpu {

struct SortItem {
  int64_t key;
  int64_t position;
};

/// In the order of their keys, then of their positions.
void sort_stably(SortItem* items, int64_t count, int64_t wanted);

/// Sorts them all by their keys alone, as `torch.sort` does.
void sort_by_key(SortItem* items, int64_t count);

/// Compares keys alone, by the algorithms that `torch.topk` picks, so that ties fall as they do
/// there.
void select_least(SortItem* items, int64_t count, int64_t wanted, int64_t sorted);

}  // namespace vitrify::cpu

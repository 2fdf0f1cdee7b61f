#pragma once

#include <cstddef>
#include <cstdint>

namespace vitrify::cpu {

/// A hash that changes whenever any of the bytes does.
///
/// If they lie in a private mapping of a file, only the pages that have been written to are read:
/// the others are still the file's, and the page table tells which is which.
uint64_t hash_contents(const void* data, size_t bytes, bool maps_file);

}  // namespace vitrify::cpu

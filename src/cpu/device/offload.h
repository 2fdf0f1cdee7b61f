#pragma once

#include <cstddef>

/// Moves a weight's pages to a file without changing its address, so that every pointer to it stays
/// good and whatever was prepared from it stays current.
namespace vitrify::cpu {

/// Writes the whole pages within a weight to the empty `file`, and maps that privately in their
/// place.
///
/// The memory must be private to the process. Gives 0, or an `errno` and changes nothing.
int offload(void* data, size_t bytes, int file);

/// Puts fresh memory in place of the whole pages within an allocation that is about to be freed. An
/// allocator may count on pages that it has discarded reading as zeros, which a file's do not.
void unmap_files(void* data, size_t bytes);

/// Whether a file's own system keeps it in memory, as tmpfs does.
bool is_held_in_memory(int file);

}  // namespace vitrify::cpu

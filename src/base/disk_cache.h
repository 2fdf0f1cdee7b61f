#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "base/hash.h"

/// Object files and timings by key, in the folder `kernels` of `VITRIFY_CACHE_DIR`, or else of
/// `XDG_CACHE_HOME/vitrify` or `~/.cache/vitrify`. Any number of processes may share it, and none
/// ever waits for another. It holds code that will be run, so no folder or entry is used that
/// another user owns or could write to.
namespace vitrify::disk_cache {

/// The folder, and whether it is used. Makes it if it is missing.
std::optional<std::pair<std::string, bool>> location();

/// The most bytes that it may take, from `VITRIFY_CACHE_MB`. With 0 it is not used.
int64_t capacity();

/// Nothing if the entry is absent or damaged.
std::optional<std::string> find(const Digest& key);

/// Publishes an entry whole, or silently not at all. Makes room by removing those that have gone
/// longest unused.
void insert(const Digest& key, std::string_view object);

struct Usage {
  int64_t entries = 0;
  int64_t bytes = 0;  ///< In whole blocks, and with what killed processes left half written.
};

Usage usage();

/// Removes the files that `usage` counts, and no others.
void clear();

}  // namespace vitrify::disk_cache

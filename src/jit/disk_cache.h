#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "base/hash.h"

/// Object files and timings by key, in the folder `kernels` of `VITRIFY_CACHE_DIR`, or else of
/// `XDG_CACHE_HOME/vitrify` or `~/.cache/vitrify`. Any number of processes may share it. It holds
/// code that will be run, so it is not used if another user could write to it.
namespace vitrify::jit::disk_cache {

/// The folder, and whether it is used. Makes it if it is missing.
std::optional<std::pair<std::string, bool>> location();

/// Nothing if the entry is absent or damaged.
std::optional<std::string> find(const Digest& key);

/// Publishes an entry whole, or silently not at all.
void insert(const Digest& key, std::string_view object);

}  // namespace vitrify::jit::disk_cache

#pragma once

#include <sys/stat.h>

#include <memory>

#include "base/descriptor.h"

namespace vitrify::file {

/// Maps a copy of a regular file, which no later write to the file reaches. Gives null if no folder
/// has room for one.
///
/// All of a user's processes that do so for the same contents share one copy, and so its pages. The
/// last of them removes it; what a killed one left goes with the next to come or go.
std::shared_ptr<const void> map_snapshot(const Descriptor& file, const struct stat& status);

}  // namespace vitrify::file

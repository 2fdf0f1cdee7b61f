#pragma once

#include "file/archive.h"

namespace vitrify::deploy {

/// Readies a captured graph for saving. It encodes what the graph quantizes, drops what is then
/// unused, and copies the rest, so the draft's tensors may be borrowed. The result is exactly what
/// loading its file would give.
file::Archive finish(file::Archive draft, int threads);

/// As a file would give it, and so within a file's limits.
file::Archive as_loaded(const file::Archive& archive);

}  // namespace vitrify::deploy

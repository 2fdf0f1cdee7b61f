#pragma once

#include <span>

#include "file/archive.h"

namespace vitrify::deploy {

/// One program with the entries and the files of all. Tensors of one name and value become one.
/// Where the values differ, the later gets its first entry's name before its own, unless it is
/// state, which is refused.
file::Archive combine(std::span<const file::Archive> parts);

}  // namespace vitrify::deploy

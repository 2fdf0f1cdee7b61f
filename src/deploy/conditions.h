#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/extent.h"

namespace vitrify::deploy {

/// What a size must be, in words such as "a multiple of 32, such as 192 or 224", from the values
/// near `given` that `suits` takes. Nothing if it takes none of those.
std::optional<std::string> describe_suitable(int64_t given, Range range,
                                             const std::function<bool(int64_t)>& suits);

}  // namespace vitrify::deploy

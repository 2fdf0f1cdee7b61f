#pragma once

#include <span>

#include "deploy/signature.h"

namespace vitrify::deploy {

/// Refuses a call in which an input that is written shares an element with another. The model would
/// see the write in both, and a graph does not say which reads come after it.
void require_apart(const Signature& signature, std::span<const file::View> inputs);

}  // namespace vitrify::deploy

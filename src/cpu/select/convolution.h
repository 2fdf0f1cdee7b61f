#pragma once

#include "cpu/isa.h"
#include "cpu/select/winograd.h"
#include "graph/graph.h"

namespace vitrify::cpu {

/// A convolution without its bias, computed channels-last. The result has the logical shape
/// [batch, channels, spatial...], as a view of channels-last memory, and what follows inherits
/// that.
Value convolve(Graph& graph, const Target& target, const op::Convolution& convolution, Value input,
               Value weights, std::optional<WinogradVariant> variant);

}  // namespace vitrify::cpu

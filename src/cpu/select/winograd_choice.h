#pragma once

#include <functional>
#include <optional>

#include "cpu/isa.h"
#include "cpu/select/winograd.h"
#include "graph/graph.h"

namespace vitrify::cpu {

/// Gives the time that a convolution takes directly, and then by each of these variants.
using ConvolutionTimer = std::function<std::vector<double>(
    const Graph&, Value, const std::vector<WinogradVariant>& variants)>;

/// The variant for each convolution that Winograd's algorithm should compute, by a cost model
/// that counts its larger weights, or by `timer` if there is one. Together the weights grow by at
/// most `extra_bytes`, which goes where it saves most. The default is the size of the graph's
/// weights, and at least 1 GiB.
PerValue<std::optional<WinogradVariant>> choose_winograd(const Graph& graph, const Target& target,
                                                         std::optional<int64_t> extra_bytes,
                                                         const ConvolutionTimer& timer);

}  // namespace vitrify::cpu

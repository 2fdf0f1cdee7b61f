#pragma once

#include <optional>

#include "graph/graph.h"
#include "target/target.h"

namespace vitrify::plan {

/// The form for each convolution that Winograd's algorithm should compute, by a cost model
/// that counts its larger weights. Together the weights grow by at most `extra_bytes`, which goes
/// where it saves most. The default is the size of the graph's weights, and at least 1 GiB.
PerValue<std::optional<int>> choose_winograd(const Graph& graph, const Target& target,
                                             std::optional<int64_t> extra_bytes);

}  // namespace vitrify::plan

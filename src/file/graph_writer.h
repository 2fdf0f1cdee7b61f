#pragma once

#include <span>

#include "file/json.h"
#include "graph/graph.h"

namespace vitrify::file {

/// The graph's inputs and outputs must be row-major. `symbols` has a name for each of its symbols.
Json write_graph(const Graph& graph, std::span<const std::string> symbols);

/// What the graph requires of its sizes, which covers its regions too.
Json write_checks(const Graph& graph, std::span<const std::string> symbols);

}  // namespace vitrify::file

#pragma once

#include <string>

#include "graph/graph.h"

namespace vitrify {

/// For example "float32[s0, 768]".
std::string to_string(const Type& type);

/// One line for each symbol, check, node and output. Equal text means an equal computation.
std::string to_string(const Graph& graph);

}  // namespace vitrify

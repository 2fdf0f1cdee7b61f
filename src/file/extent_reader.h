#pragma once

#include <map>
#include <string>

#include "file/json.h"
#include "graph/graph.h"

/// Sizes from a stranger. Kernels compute with extents unchecked, so whatever could overflow or
/// divide by zero is refused here, or becomes one of the graph's checks on each call.
namespace vitrify::file {

using SymbolTable = std::map<std::string, Extent>;

Extent read_extent(const Json& json, const SymbolTable& symbols, Graph& graph);

/// Holds the rank, each size and any product of the sizes within the limits.
void limit_shape(const Shape& shape, Graph& graph);

}  // namespace vitrify::file

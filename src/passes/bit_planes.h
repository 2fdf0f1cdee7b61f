#pragma once

#include "graph/graph.h"

/// Codes of fewer than 8 bits, packed into bytes by ordinary nodes, so that a file needs no dtype
/// for them. A code is cut into *planes* of 4, 2 and 1 bits. A plane's fields are cut into as many
/// runs as fit in a byte, and each run takes its own bits of the same bytes.
namespace vitrify::passes {

/// A vector of bytes, from uint8 codes of known shape.
Value pack_planes(Graph& graph, Value codes, int bits);
Value unpack_planes(Graph& graph, Value bytes, int bits, const Shape& shape);

}  // namespace vitrify::passes

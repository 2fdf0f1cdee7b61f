#pragma once

#include <functional>

#include "file/extent_reader.h"

namespace vitrify::file {

/// Builds the graphs of one file. A file states no node's type: each is inferred as the node is
/// added, by the rules that keep every access within its tensor.
class GraphReader {
 public:
  /// Adds to `graph`, which has the symbols and no node yet.
  Graph read(const Json& json, Graph graph, const SymbolTable& symbols,
             const std::function<bool(size_t position)>& is_weight);

 private:
  size_t values_ = 0;
};

}  // namespace vitrify::file

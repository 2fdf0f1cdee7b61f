#pragma once

#include <functional>
#include <string>

#include "graph/graph.h"

namespace vitrify::cuda {

/// One heavy operation at its typical sizes, computed both ways from the same inputs.
struct Contest {
  std::string name;  ///< For people.
  Graph ours;
  Graph theirs;  ///< By PyTorch's kernel, after which a last step copies the result.
  /// Whether that step stands for an epilogue which only our kernel can take in, and so counts.
  bool is_charged;
  int count = 0;  ///< Of the nodes that it stands for.
};

/// Says of each contest whether PyTorch's kernel is to be kept.
using Referee = std::function<std::vector<bool>(const std::vector<Contest>&)>;

/// Has PyTorch's kernel compute each product, convolution and attention of floats for which
/// `referee` prefers it.
Graph hold_contests(const Graph& graph, const Referee& referee);

}  // namespace vitrify::cuda

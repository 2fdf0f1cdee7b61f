#pragma once

#include <functional>
#include <vector>

#include "graph/rewrite.h"

namespace vitrify::passes {

/// A float32 product of activations and of frozen weights that are not codes already, or a look-up
/// of rows in a table of such weights.
struct Layer {
  /// The index of each enclosing branch or loop with the number of its region, and then its own.
  std::vector<int> path;
  /// The product in `Layers::flat`.
  Value product;
  /// The position of the largest input from which its weights come.
  int source;
  /// The number of the first layer that reads the same activations in the same way.
  int family;
  bool is_convolution;
  bool is_table;
  /// Whether its weights are one matrix, and not one for each item of a batch.
  bool is_linear = false;
  /// Whether it is depthwise or has few channels. Finding scales would then cost all that it gains.
  bool is_thin = false;
  bool is_depthwise = false;
  /// Of its activations.
  int64_t channels;
  /// Its size as a matmul, with each symbol at its hint.
  int64_t rows;
  int64_t depth;
  int64_t columns;

  bool is_nested() const { return path.size() > 1; }
  bool can_be_observed() const { return !is_nested() && !is_table; }
  bool can_be_adjusted() const { return can_be_observed() && is_linear; }
};

struct Layers {
  /// The graph with the nodes of its regions laid beside the others. It has no outputs.
  Graph flat;
  std::vector<Layer> all;

  const Node& node(const Layer& layer) const { return flat[layer.product]; }
};

/// Leaves out convolutions whose groups have too few channels to gain from dot products.
/// Codes make a table smaller, and no faster, so tables count only `with_tables`.
Layers find_layers(const Graph& graph, bool with_tables = false);

/// Gives the new value of layer `number`, which is `product` in the graph or region being
/// rewritten.
using LayerRule = std::function<Value(Rewriter&, int number, const Node& product)>;

/// Replaces each layer, within branches and loops too.
Graph rewrite_layers(const Graph& graph, const Layers& layers, const LayerRule& rule,
                     const Rewriter::Rule& for_others = {});

/// A graph of nothing but one family of layers, on activations of their typical size.
Graph isolate_family(const Layers& layers, int family);

}  // namespace vitrify::passes

#include "passes/layers.h"

#include <algorithm>
#include <map>
#include <utility>

#include "graph/analysis.h"
#include "graph/build.h"
#include "graph/regions.h"
#include "graph/views.h"

namespace vitrify::passes {
namespace {

using Path = std::vector<int>;

/// The most channels that one step of an integer tile takes.
constexpr int64_t channel_step = 16;
/// Above the tables of positions and of rotary angles that most models have, and below
/// vocabularies.
constexpr int64_t least_table_rows = 4097;

Path extended(Path path, std::initializer_list<int> steps) {
  path.insert(path.end(), steps);
  return path;
}

/// Copies `graph` and its regions into `layers.flat`, and lists every product and look-up as a
/// layer.
void flatten(Layers& layers, const Graph& graph, const Values& inputs, const Path& path) {
  Graph& flat = layers.flat;
  PerValue<Value> copies(graph);
  for (const Value value : ancestors(graph, output_values(graph))) {
    const Node& node = graph[value];
    Values operands;
    for (const Value operand : node.operands) operands.push_back(copies[operand]);
    const auto* input = node.as<op::Input>();
    copies[value] = input ? inputs[input->position] : flat.add(node.operation, operands);
    if (node.is<op::Matmul, op::Convolution, op::Gather>()) {
      layers.all.push_back({.path = extended(path, {value.index}), .product = copies[value]});
    }
    if (node.is<op::Branch>()) operands.erase(operands.begin());
    if (const auto* loop = node.as<op::Loop>()) {
      for (Value& carried : std::span(operands).first(loop->body->outputs().size())) {
        carried = flat.add_input(flat[carried].type, row_major_strides(flat.shape(carried)));
      }
    }
    for (int side = 0; const Region& region : regions_of(node)) {
      flatten(layers, *region, operands, extended(path, {value.index, side++}));
    }
  }
}

/// The largest input from which frozen `weights` come, unless they come from codes.
std::optional<Value> float_source(const Graph& graph, Value weights) {
  const auto size = [&](Value value) { return graph.estimate(product(graph.shape(value))); };
  std::optional<Value> largest;
  for (const Value value : ancestors(graph, {weights})) {
    if (graph[value].is<op::Decode, op::Spread>()) return std::nullopt;
    if (graph[value].is<op::Input>() && (!largest || size(value) > size(*largest))) largest = value;
  }
  return largest && is_float(graph.dtype(*largest)) ? largest : std::nullopt;
}

/// A picture's colours.
constexpr int64_t least_channels = 3;

bool has_enough_channels(const Graph& graph, const Node& node) {
  const auto* convolution = node.as<op::Convolution>();
  if (convolution == nullptr) return true;
  const Shape filter = graph.shape(node.operands[1]);
  const int64_t channels = filter[1].constant().value_or(0);
  if (convolution->groups == 1) return channels >= least_channels;
  return channels == 1 ? filter[0] == convolution->groups && convolution->groups >= channel_step
                       : channels > 0 && channels % channel_step == 0;
}

void measure(const Graph& graph, Layer& layer) {
  const Node& node = graph[layer.product];
  const Shape weights = graph.shape(node.operands[1]);
  layer.is_convolution = node.is<op::Convolution>();
  const Shape activations = graph.shape(node.operands[0]);
  layer.channels = graph.estimate(layer.is_convolution ? activations[1] : activations.back());
  layer.columns = graph.estimate(layer.is_convolution ? weights.front() : weights.back());
  layer.depth = graph.estimate(layer.is_convolution ? product(std::span(weights).subspan(1))
                                                    : weights.end()[-2]);
  layer.rows = graph.estimate(product(node.type.shape)) / layer.columns;
  layer.is_thin = layer.is_convolution && graph.estimate(weights[1]) < channel_step;
  layer.is_depthwise = layer.is_thin && node.as<op::Convolution>()->groups > 1;
}

/// Whether a look-up takes whole rows of a large matrix of weights.
bool measure_table(const Graph& graph, const PerValue<bool>& frozen, Layer& layer) {
  const Node& node = graph[layer.product];
  const Value table = node.operands[0];
  const Axes whole_rows{op::Gather::indexed, node.type.rank() - 1};
  if (node.as<op::Gather>()->from != whole_rows || !frozen[table] || frozen[layer.product] ||
      !is_float(node.type.dtype) || node.type.dtype == DType::F64) {
    return false;
  }
  const Shape shape = graph.shape(table);
  const std::optional<Value> source = float_source(graph, table);
  layer.is_table = true;
  layer.depth = layer.channels = shape[0].constant().value_or(0);
  layer.columns = shape[1].constant().value_or(0);
  if (!source || layer.depth < least_table_rows || layer.columns < channel_step) return false;
  layer.source = graph[*source].as<op::Input>()->position;
  layer.rows = graph.estimate(product(node.type.shape)) / layer.columns;
  return true;
}

Graph rewrite_within(const Graph& graph, const std::map<Path, int>& numbers, const Path& path,
                     const LayerRule& rule, const Rewriter::Rule& for_others = {}) {
  return Rewriter::run(graph, [&](Rewriter& rewriter, Value value) -> std::optional<Value> {
    const Node& node = graph[value];
    if (const auto found = numbers.find(extended(path, {value.index})); found != numbers.end()) {
      return rule(rewriter, found->second, node);
    }
    std::vector<Region> regions = regions_of(node);
    if (regions.empty()) return for_others ? for_others(rewriter, value) : std::nullopt;
    for (int side = 0; Region & region : regions) {
      region = std::make_shared<const Graph>(
          rewrite_within(*region, numbers, extended(path, {value.index, side++}), rule));
    }
    const Values operands = rewriter.operands(value);
    return node.is<op::Loop>() ? rewriter.graph().add(op::Loop{regions[0]}, operands)
                               : rewriter.graph().add(op::Branch{regions[0], regions[1]}, operands);
  });
}

}  // namespace

Layers find_layers(const Graph& graph, bool with_tables) {
  Layers layers{graph.with_same_sizes(), {}};
  Graph& flat = layers.flat;
  Values inputs;
  for (const Input& input : graph.inputs()) {
    inputs.push_back(flat.add_input(graph[input.value].type, input.strides, input.is_weight));
  }
  flatten(layers, graph, inputs, {});

  const PerValue<bool> frozen = find_frozen(flat);
  std::map<std::tuple<Path, Value, Operation>, int> families;
  for (Layer layer : std::exchange(layers.all, {})) {
    const Node& node = layers.node(layer);
    if (node.is<op::Gather>()) {
      layer.family = static_cast<int>(layers.all.size());
      if (with_tables && measure_table(flat, frozen, layer)) layers.all.push_back(layer);
      continue;
    }
    // Weights that are repeated for a batch of any size are not frozen as a whole.
    const Value weights = without_broadcast(flat, node.operands[1]);
    const Shape shape = flat.shape(node.operands[1]);
    const Shape activations = flat.shape(node.operands[0]);
    const Extent channels = node.is<op::Matmul>() ? activations.back() : activations[1];
    if (node.type.dtype != DType::F32 || !channels.is_constant() || frozen[node.operands[0]] ||
        !frozen[weights] || !product(std::span(shape).last(2)).is_constant() ||
        product(shape) == 0 || product(node.type.shape) == 0 || !has_enough_channels(flat, node)) {
      continue;
    }
    const std::optional<Value> source = float_source(flat, weights);
    if (!source) continue;
    layer.source = flat[*source].as<op::Input>()->position;
    measure(flat, layer);
    layer.is_linear =
        !layer.is_convolution && product(flat.shape(weights)) == product(std::span(shape).last(2));
    const Path region(layer.path.begin(), layer.path.end() - 1);
    layer.family =
        families.try_emplace({region, node.operands[0], node.operation}, std::ssize(layers.all))
            .first->second;
    layers.all.push_back(layer);
  }
  return layers;
}

Graph rewrite_layers(const Graph& graph, const Layers& layers, const LayerRule& rule,
                     const Rewriter::Rule& for_others) {
  std::map<Path, int> numbers;
  for (int number = 0; const Layer& layer : layers.all) numbers[layer.path] = number++;
  return rewrite_within(graph, numbers, {}, rule, for_others);
}

Graph isolate_family(const Layers& layers, int family) {
  Graph flat = layers.flat;
  const Layer& first = layers.all.at(family);
  Graph graph;
  // Channels come last in memory, as they do within a compiled model.
  const auto order = [&](Value value) {
    Axes axes = build::all_axes(flat.rank(value));
    if (first.is_convolution) std::rotate(axes.begin() + 1, axes.begin() + 2, axes.end());
    return axes;
  };
  const auto like = [&](Value value, bool is_weight) {
    Shape shape;
    for (const int axis : order(value)) shape.emplace_back(flat.estimate(flat.shape(value)[axis]));
    const Type type{flat.dtype(as_stored(flat, value)), shape};
    const Value stored = graph.add_input(type, row_major_strides(shape), is_weight);
    return build::permute(graph, build::cast(graph, stored, DType::F32),
                          build::inverse(order(value)));
  };
  const Value activations = like(layers.node(first).operands[0], false);
  for (const Layer& layer : layers.all) {
    if (layer.family != family) continue;
    const Node& node = layers.node(layer);
    Shape shape = flat.shape(node.operands[1]);
    for (Extent& size : shape) size = flat.estimate(size);
    const Value weights =
        build::broadcast(graph, like(without_broadcast(flat, node.operands[1]), true), shape);
    const Value result = build::permute(graph, graph.add(node.operation, {activations, weights}),
                                        order(layer.product));
    // A model of 16 bits rounds it.
    const DType stored = graph.dtype(as_stored(graph, activations));
    graph.add_output(is_half(stored) ? build::cast(graph, result, stored) : result,
                     row_major_strides(graph.shape(result)));
  }
  return graph;
}

}  // namespace vitrify::passes

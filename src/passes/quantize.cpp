#include "passes/quantize.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "base/error.h"
#include "graph/build.h"
#include "graph/views.h"
#include "passes/encoders.h"
#include "passes/outliers.h"

namespace vitrify::passes {
namespace {

using enum ElementOp;
using build::map;

/// The most activations that share a scale in `int8dq`. Each group costs its own rescaling, and on
/// GPT-2 this size halves the error of a scale for each token.
constexpr int64_t longest_group = 256;
/// Below this, rescaling costs more than the accuracy is worth.
constexpr int64_t shortest_group = 96;
/// Every integer tile's step divides this.
constexpr int64_t group_step = 32;
/// A layer with this many times more columns than depth scores a vocabulary. Its errors reach the
/// output undamped, so even a dynamic or weight-only scheme sets its outliers apart.
constexpr int64_t vocabulary_ratio = 16;
/// From this depth on, the outliers' own product costs a few percent at most.
constexpr int64_t least_depth_for_outliers = 256;

/// A size that divides `depth`, since a short group would cost a copy of the activations. It may be
/// the whole depth.
int64_t activation_group(const Scheme& scheme, int64_t depth) {
  if (scheme.group > 0) return depth % group_step == 0 ? std::gcd(scheme.group, depth) : depth;
  for (int64_t group = longest_group; group >= shortest_group; group -= group_step) {
    if (depth % group == 0) return group;
  }
  return depth;
}

Axes all_but(const Graph& graph, Value value, int axis) {
  Axes axes = build::all_axes(graph.rank(value));
  axes.erase(axes.begin() + axis);
  return axes;
}

/// The largest magnitude at each position along `axis`, as a vector.
Value peaks_along(Graph& graph, Value value, int axis) {
  return build::reshape(graph, peak(graph, value, all_but(graph, value, axis)),
                        {graph.shape(value)[axis]});
}

/// The two sides of a layer, and where their channels lie.
class Sides {
 public:
  Sides(Graph& graph, Operation operation, Value activations, Value weights)
      : left(activations), right(weights), graph_(graph), operation_(std::move(operation)) {
    if (convolution() != nullptr) return;
    // One matrix that is repeated for a batch is an ordinary layer on more rows.
    const Shape shape = graph.shape(right);
    const Shape matrix(shape.end() - 2, shape.end());
    right = without_broadcast(graph, right);
    if (product(graph.shape(right)) == product(matrix) && graph.shape(right).back() == matrix[1] &&
        graph.shape(right).end()[-2] == matrix[0]) {
      const Shape rows = graph.shape(left);
      left =
          build::reshape(graph, left, {product(std::span(rows).first(rows.size() - 1)), matrix[0]});
      right = build::reshape(graph, right, matrix);
    } else {
      right = weights;
    }
  }

  const op::Convolution* convolution() const { return std::get_if<op::Convolution>(&operation_); }
  bool is_matrix() const { return graph_.rank(right) == 2; }
  int left_axis() const { return convolution() ? 1 : graph_.rank(left) - 1; }
  int right_axis() const { return convolution() ? 1 : graph_.rank(right) - 2; }
  int64_t channels() const { return graph_.shape(left)[left_axis()].constant_term(); }

  /// The weights, with a first axis for the channels of the activations.
  Value weights_by_channel() const {
    if (!convolution()) return build::move_axis(graph_, right, right_axis(), 0);
    const Value apart =
        build::permute(graph_, build::reshape(graph_, right, grouped()), {0, 2, 1, 3});
    return build::reshape(graph_, apart, {channels(), grouped()[1] * grouped()[3]});
  }

  Value along_left(Value vector) const {
    return build::along_axis(graph_, vector, left_axis(), graph_.rank(left));
  }

  /// Multiplies the weights that meet each channel by its element of `vector`.
  void scale_right(Value vector) {
    if (!convolution()) {
      right = map(graph_, Mul,
                  {right, build::along_axis(graph_, vector, right_axis(), graph_.rank(right))});
      return;
    }
    const Shape shape = grouped();
    const Value spread =
        build::broadcast(graph_, build::reshape(graph_, vector, {shape[0], 1, shape[2], 1}), shape);
    right = map(graph_, Mul, {right, build::reshape(graph_, spread, graph_.shape(right))});
  }

  Value left;
  Value right;

 private:
  /// [groups, filters, channels, taps].
  Shape grouped() const {
    const Shape shape = graph_.shape(right);
    const int64_t groups = convolution()->groups;
    return {groups, floor_div(shape[0], groups), shape[1], product(std::span(shape).subspan(2))};
  }

  Graph& graph_;
  Operation operation_;
};

Value fill_fours(Graph& graph, Value value, int axis) {
  return build::pad_to_multiple(graph, value, axis, 4);
}

/// Keeps 16-bit weights at 16 bits.
Value pruned(Graph& graph, Value weights) {
  const Value filled = fill_fours(graph, as_stored(graph, weights), graph.rank(weights) - 2);
  const auto [kept, places] = prune_two_of_four(graph, filled);
  return build::cast(graph, graph.add(op::Spread{}, {kept, places}), DType::F32);
}

Value encoded_weights(Graph& graph, const Sides& sides, const Choice& choice) {
  const Scheme& scheme = *choice.scheme;
  const int axis = sides.right_axis();
  if (scheme.group > 0) {
    return build::decode(graph,
                         encode_in_groups(graph, scheme.weights, sides.right, axis, scheme.group));
  }
  const Axes depth = sides.convolution() ? all_but(graph, sides.right, 0) : Axes{axis};
  if (!choice.sparse) {
    return build::decode(graph, encode_symmetric(graph, scheme.weights, sides.right, depth));
  }
  const auto [kept, places] = prune_two_of_four(graph, sides.right);
  Encoded encoded = encode_symmetric(graph, scheme.weights, kept, depth);
  encoded.codes = graph.add(op::Spread{}, {encoded.codes, places});
  return build::decode(graph, encoded);
}

/// With scales that each call finds.
Value encoded_activations(Graph& graph, const Sides& sides, const Scheme& scheme) {
  const Format format = scheme.activations;
  if (!info(format).is_integer()) {
    const Value most = peak(graph, sides.left, build::all_axes(graph.rank(sides.left)));
    return round_to(graph, format, sides.left, scale_for(graph, format, most));
  }
  if (sides.convolution()) {
    const Axes image = all_but(graph, sides.left, 0);
    return build::decode(graph, encode_symmetric(graph, format, sides.left, image));
  }
  const int axis = sides.left_axis();
  const int64_t group = activation_group(scheme, sides.channels());
  return build::decode(graph, group < sides.channels()
                                  ? encode_in_groups(graph, format, sides.left, axis, group)
                                  : encode_symmetric(graph, format, sides.left, {axis}));
}

/// What a static scheme knows of each channel. Layers of one family share it, and so their codes.
struct Peaks {
  Value activations;
  Value weights;
};

void apply_calibration(Graph& graph, Sides& sides, Format format, const Peaks& peaks) {
  if (!info(format).is_integer()) {
    const Value scale = scale_for(graph, format, peak(graph, peaks.activations, {0}));
    sides.left = round_to(graph, format, sides.left, scale);
    return;
  }
  const Value scales = smoothed_scales(graph, peaks.activations, peaks.weights);
  const Value one = build::constant(graph, DType::F32, 1);
  const Value scaled =
      map(graph, Mul, {sides.left, sides.along_left(map(graph, Div, {one, scales}))});
  sides.left = build::decode(graph, {format, build::encode(graph, format, scaled), one});
  sides.scale_right(scales);
}

/// What ranks the channels of a layer whose outliers should stay in float.
std::optional<Value> importance(Graph& graph, const Sides& sides, const Scheme& scheme,
                                const std::optional<Peaks>& peaks) {
  if (!sides.is_matrix() || sides.channels() < least_depth_for_outliers) return std::nullopt;
  if (peaks && info(scheme.activations).is_integer()) {
    return map(graph, Mul, {peaks->activations, peaks->weights});
  }
  const int64_t columns = graph.shape(sides.right)[1].constant_term();
  return columns >= vocabulary_ratio * sides.channels() ? gain_of(graph, sides.left) : std::nullopt;
}

Value quantize_layer(Graph& graph, const Node& node, Values operands, const Choice& choice,
                     std::optional<Peaks> peaks) {
  Sides sides(graph, node.operation, operands[0], operands[1]);
  if (choice.sparse) {
    sides.left = fill_fours(graph, sides.left, sides.left_axis());
    sides.right = pruned(graph, sides.right);
    if (peaks)
      peaks = {fill_fours(graph, peaks->activations, 0), fill_fours(graph, peaks->weights, 0)};
  }
  std::optional<Outliers> outliers;
  if (const Scheme* scheme = choice.scheme) {
    if (const std::optional<Value> ranking = importance(graph, sides, *scheme, peaks)) {
      outliers = set_apart(graph, sides.left, sides.right, *ranking);
      sides.left = map(graph, Mul, {sides.left, outliers->mask});
      sides.scale_right(outliers->mask);
      if (peaks) peaks->activations = map(graph, Mul, {peaks->activations, outliers->mask});
    }
    if (peaks) {
      apply_calibration(graph, sides, scheme->activations, *peaks);
    } else if (scheme->scales == Scheme::Scales::EachCall) {
      sides.left = encoded_activations(graph, sides, *scheme);
    }
    sides.right = encoded_weights(graph, sides, choice);
  }
  operands[0] = sides.left;
  operands[1] = sides.right;
  Value result = graph.add(node.operation, operands);
  if (outliers) result = map(graph, Add, {result, outliers->product});
  return build::reshape(graph, result, node.type.shape);
}

void check_choice(const Layer& layer, const Choice& choice) {
  require(!choice.sparse || !layer.is_convolution, "a convolution cannot be sparse");
  if (choice.scheme == nullptr) return;
  const Scheme& scheme = *choice.scheme;
  require(!choice.sparse || scheme.allows_sparsity(), "{} cannot be sparse", scheme.name);
  require(!layer.is_convolution || scheme.covers_convolutions(), "{} does not cover convolutions",
          scheme.name);
  require(!layer.is_nested() || !scheme.is_static(), "{} cannot be within a branch or a loop",
          scheme.name);
}

bool is_static(const Choice& choice) { return choice.scheme && choice.scheme->is_static(); }

}  // namespace

Graph quantize(const Graph& graph, const Layers& layers, std::span<const Choice> choices) {
  require(choices.size() == layers.all.size(), "each layer needs its choice");
  Graph extended = graph;
  std::map<int, Value> calibrations;
  for (int number = 0; const Layer& layer : layers.all) {
    check_choice(layer, choices[number]);
    if (is_static(choices[number])) {
      const Type type{DType::F32, {layer.channels}};
      calibrations[number] = extended.add_input(type, {1}, /*is_weight=*/true);
    }
    ++number;
  }

  const auto peaks_of = [&](Rewriter& rewriter, int family) {
    Graph& out = rewriter.graph();
    std::optional<Peaks> peaks;
    for (const auto& [number, calibration] : calibrations) {
      if (layers.all[number].family != family) continue;
      const Value member{layers.all[number].path.front()};
      const Values operands = rewriter.operands(member);
      const Sides sides(out, graph[member].operation, operands[0], operands[1]);
      const Value weights = peaks_along(out, sides.weights_by_channel(), 0);
      peaks = peaks ? Peaks{peaks->activations, map(out, Max, {peaks->weights, weights})}
                    : Peaks{rewriter(calibration), weights};
    }
    return peaks;
  };
  return rewrite_layers(extended, layers, [&](Rewriter& rewriter, int number, const Node& node) {
    const Choice& choice = choices[number];
    Values operands;
    for (const Value operand : node.operands) operands.push_back(rewriter(operand));
    if (choice.scheme == nullptr && !choice.sparse) {
      return rewriter.graph().add(node.operation, operands);
    }
    const std::optional<Peaks> peaks =
        is_static(choice) ? peaks_of(rewriter, layers.all[number].family) : std::nullopt;
    return quantize_layer(rewriter.graph(), node, operands, choice, peaks);
  });
}

Graph observe(const Graph& graph, const Layers& layers) {
  Graph observed = graph;
  for (const Layer& layer : layers.all) {
    if (layer.is_nested()) continue;
    const Value activations = graph[Value{layer.path.front()}].operands[0];
    const int axis = layer.is_convolution ? 1 : graph.rank(activations) - 1;
    observed.add_output(peaks_along(observed, activations, axis), {1});
  }
  return observed;
}

Graph check_pruning(const Graph& graph, const Layers& layers) {
  Graph check = graph.with_same_sizes();
  std::map<Value, Value> inputs;
  for (size_t position = 0; const Input& input : graph.inputs()) {
    inputs[layers.flat.inputs()[position++].value] =
        check.add_input(graph[input.value].type, input.strides);
  }
  Values verdicts;
  for (const Layer& layer : layers.all) {
    Value changes = build::constant(check, DType::Bool, 0);
    if (!layer.is_convolution) {
      const Value stored = without_broadcast(layers.flat, layers.node(layer).operands[1]);
      const Value weights = copy_nodes(check, layers.flat, {stored}, inputs).front();
      const Value filled = fill_fours(check, weights, check.rank(weights) - 2);
      const Value differs = map(check, NotEqual, {pruned(check, weights), filled});
      changes = build::reduce(check, Max, differs, build::all_axes(check.rank(differs)));
    }
    verdicts.push_back(build::reshape(check, changes, {1}));
  }
  check.add_output(build::concat(check, verdicts, 0), {1});
  return check;
}

}  // namespace vitrify::passes

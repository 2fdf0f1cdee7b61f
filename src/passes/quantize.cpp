#include "passes/quantize.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "base/error.h"
#include "graph/build.h"
#include "graph/views.h"
#include "passes/encoders.h"
#include "passes/nan_flags.h"
#include "passes/outliers.h"
#include "passes/quantize_images.h"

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

Value fill_fours(Graph& graph, Value value, int axis) {
  return build::pad_to_multiple(graph, value, axis, 4);
}

/// The two sides of a matmul.
struct Sides {
  Value left;
  Value right;
  int axis;  ///< Of the right side's depth. The left side's is the next.
};

/// One matrix that is repeated for a batch becomes an ordinary layer on more rows.
Sides sides_of(Graph& graph, const Values& operands) {
  const Shape shape = graph.shape(operands[1]);
  const Shape matrix(shape.end() - 2, shape.end());
  const Value stored = without_broadcast(graph, operands[1]);
  Shape single(shape.size() - 2, 1);
  single.insert(single.end(), matrix.begin(), matrix.end());
  if (graph.shape(stored) != single) return {operands[0], operands[1], graph.rank(stored) - 2};
  const Shape left = graph.shape(operands[0]);
  const Extent rows = product(std::span(left).first(left.size() - 1));
  return {build::reshape(graph, operands[0], {rows, matrix[0]}),
          build::reshape(graph, stored, matrix), 0};
}

int64_t depth_of(const Graph& graph, const Sides& sides) {
  return graph.shape(sides.right)[sides.axis].constant_term();
}

/// Multiplies the weights that meet each channel by its element of `vector`.
void scale_right(Graph& graph, Sides& sides, Value vector) {
  sides.right = map(graph, Mul, {sides.right, build::along_axis(graph, vector, 0, 2)});
}

/// Keeps 16-bit weights at 16 bits.
Value pruned(Graph& graph, Value weights) {
  const Value filled = fill_fours(graph, as_stored(graph, weights), graph.rank(weights) - 2);
  const auto [kept, places] = prune_two_of_four(graph, filled);
  return build::cast(graph, graph.add(op::Spread{}, {kept, places}), DType::F32);
}

Value encoded_weights(Graph& graph, const Sides& sides, const Choice& choice,
                      std::optional<Value> adjustments) {
  const Format format = choice.scheme->weights;
  if (const int64_t group = choice.scheme->group; group > 0) {
    Encoded encoded = encode_in_groups(graph, format, sides.right, sides.axis, group);
    if (adjustments) {
      // Bytes wrap, so this also subtracts.
      const Value steps = build::bit_cast(graph, *adjustments, info(format).dtype);
      encoded.codes = map(graph, Add, {encoded.codes, steps});
    }
    return build::decode(graph, encoded);
  }
  if (!choice.sparse) {
    return build::decode(graph, encode_symmetric(graph, format, sides.right, {sides.axis}));
  }
  const auto [kept, places] = prune_two_of_four(graph, sides.right);
  Encoded encoded = encode_symmetric(graph, format, kept, {sides.axis});
  encoded.codes = graph.add(op::Spread{}, {encoded.codes, places});
  return build::decode(graph, encoded);
}

/// The same rows, with their axes as they were before a layer merged them. A reduction of those can
/// join the kernel of a norm.
Value as_computed(Graph& graph, Value rows) {
  Value source = as_stored(graph, rows);
  const Extent length = graph.shape(rows).back();
  while (graph[source].is<op::Reshape>()) {
    const Value before = graph[source].operands[0];
    if (graph.rank(before) == 0 || graph.shape(before).back() != length) break;
    source = before;
  }
  return build::cast(graph, source, graph.dtype(rows));
}

/// Merges the axes of what was found from such rows.
Value for_each_row(Graph& graph, Value found, const Sides& sides) {
  Shape shape = graph.shape(sides.left);
  shape.back() = graph.shape(found).back();
  return build::reshape(graph, found, shape);
}

/// With scales that each call finds.
Value encoded_activations(Graph& graph, const Sides& sides, const Choice& choice) {
  const Scheme& scheme = *choice.scheme;
  const Format format = scheme.activations;
  const Value rows = as_computed(graph, sides.left);
  const int last = graph.rank(rows) - 1;
  if (!info(format).is_integer()) {
    const Value most =
        build::reduce(graph, Max, peak(graph, rows, {last}), build::all_axes(last + 1));
    const Value scale = scale_for(graph, format, build::reshape(graph, most, {1}));
    return round_to(graph, format, sides.left, scale);
  }
  const int axis = sides.axis + 1;
  const int64_t depth = depth_of(graph, sides);
  const int64_t group =
      choice.scales_whole_tokens && scheme.group == 0 ? depth : activation_group(scheme, depth);
  if (group < depth)
    return build::decode(graph, encode_in_groups(graph, format, sides.left, axis, group));
  Encoded encoded = encode_symmetric(graph, format, rows, {last});
  encoded.codes = for_each_row(graph, encoded.codes, sides);
  encoded.scales = for_each_row(graph, encoded.scales, sides);
  return build::decode(graph, encoded);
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
  const Value scaled = map(graph, Mul, {sides.left, map(graph, Div, {one, scales})});
  const Value rows = as_computed(graph, sides.left);
  const Value flags = for_each_row(graph, nan_flag(graph, rows, {graph.rank(rows) - 1}), sides);
  sides.left = build::decode(graph, {format, build::encode(graph, format, scaled), flags});
  scale_right(graph, sides, scales);
}

/// What ranks the channels of a layer whose outliers should stay in float.
std::optional<Value> importance(Graph& graph, const Sides& sides, const Scheme& scheme,
                                const std::optional<Peaks>& peaks) {
  const int64_t depth = depth_of(graph, sides);
  if (sides.axis > 0 || depth < least_depth_for_outliers) return std::nullopt;
  if (peaks && info(scheme.activations).is_integer()) {
    return map(graph, Mul, {peaks->activations, peaks->weights});
  }
  const int64_t columns = graph.shape(sides.right)[1].constant_term();
  return columns >= vocabulary_ratio * depth ? gain_of(graph, sides.left) : std::nullopt;
}

/// Leaves zeros in their place.
std::optional<Outliers> take_outliers(Graph& graph, Sides& sides, const Scheme& scheme,
                                      std::optional<Peaks>& peaks) {
  const std::optional<Value> ranking = importance(graph, sides, scheme, peaks);
  if (!ranking) return std::nullopt;
  const Outliers outliers = set_apart(graph, sides.left, sides.right, *ranking);
  sides.left = map(graph, Mul, {sides.left, outliers.mask});
  scale_right(graph, sides, outliers.mask);
  if (peaks) peaks->activations = map(graph, Mul, {peaks->activations, outliers.mask});
  return outliers;
}

Value quantize_matmul(Graph& graph, const Node& node, Values operands, const Choice& choice,
                      std::optional<Peaks> peaks, std::optional<Value> adjustments) {
  Sides sides = sides_of(graph, operands);
  if (choice.sparse) {
    sides.left = fill_fours(graph, sides.left, sides.axis + 1);
    sides.right = pruned(graph, sides.right);
    if (peaks) {
      peaks = {fill_fours(graph, peaks->activations, 0), fill_fours(graph, peaks->weights, 0)};
    }
  }
  std::optional<Outliers> outliers;
  if (const Scheme* scheme = choice.scheme) {
    outliers = take_outliers(graph, sides, *scheme, peaks);
    if (peaks) {
      apply_calibration(graph, sides, scheme->activations, *peaks);
    } else if (scheme->scales == Scheme::Scales::EachCall) {
      sides.left = encoded_activations(graph, sides, choice);
    }
    sides.right = encoded_weights(graph, sides, choice, adjustments);
  }
  operands[0] = sides.left;
  operands[1] = sides.right;
  Value result = graph.add(op::Matmul{}, operands);
  if (outliers) result = map(graph, Add, {result, outliers->product});
  return build::reshape(graph, result, node.type.shape);
}

/// With a scale for each row, which gives a tied layer's codes.
Value quantize_table(Graph& graph, const Node& node, Values operands, Format format) {
  const Value table = build::cast(graph, operands[0], DType::F32);
  operands[0] = build::decode(graph, encode_symmetric(graph, format, table, {1}));
  return build::cast(graph, graph.add(node.operation, operands), node.type.dtype);
}

void check_choice(const Layer& layer, const Choice& choice) {
  require(
      !layer.is_table || (!choice.sparse && (!choice.scheme || choice.scheme->name == "int8wo")),
      "only int8wo covers tables");
  require(!choice.sparse || !layer.is_convolution, "a convolution cannot be sparse");
  require(
      !choice.is_adjusted || (layer.can_be_adjusted() && choice.scheme && choice.scheme->group > 0),
      "only the grouped codes of a linear layer can be adjusted");
  if (choice.scheme == nullptr) return;
  const Scheme& scheme = *choice.scheme;
  require(!choice.sparse || scheme.allows_sparsity(), "{} cannot be sparse", scheme.name);
  require(!layer.is_convolution || scheme.covers_convolutions(), "{} does not cover convolutions",
          scheme.name);
  require(!layer.is_thin || scheme.is_static(), "{} does not cover thin convolutions", scheme.name);
  require(!layer.is_nested() || !scheme.is_static(), "{} cannot be within a branch or a loop",
          scheme.name);
}

bool is_static(const Choice& choice) { return choice.scheme && choice.scheme->is_static(); }

/// An empty graph, and which of its inputs stands for each of `layers.flat`.
std::pair<Graph, std::map<Value, Value>> with_same_inputs(const Graph& graph,
                                                          const Layers& layers) {
  Graph same = graph.with_same_sizes();
  std::map<Value, Value> inputs;
  for (size_t position = 0; const Input& input : graph.inputs()) {
    inputs[layers.flat.inputs()[position++].value] =
        same.add_input(graph[input.value].type, input.strides);
  }
  return {std::move(same), std::move(inputs)};
}

}  // namespace

Graph quantize(const Graph& graph, const Layers& layers, std::span<const Choice> choices) {
  require(choices.size() == layers.all.size(), "each layer needs its choice");
  Graph extended = graph;
  std::map<int, Value> calibrations;
  std::map<int, Value> adjustments;
  for (int number = 0; const Layer& layer : layers.all) {
    check_choice(layer, choices[number]);
    if (is_static(choices[number])) {
      const Type type{DType::F32, {layer.channels}};
      calibrations[number] = extended.add_input(type, {1}, /*is_weight=*/true);
    } else if (choices[number].is_adjusted) {
      const Type type{DType::I8, {layer.depth, layer.columns}};
      adjustments[number] = extended.add_input(type, {layer.columns, 1}, /*is_weight=*/true);
    }
    ++number;
  }

  const auto peaks_of = [&](Rewriter& rewriter, int family) {
    Graph& out = rewriter.graph();
    std::optional<Peaks> peaks;
    for (const auto& [number, calibration] : calibrations) {
      if (layers.all[number].family != family) continue;
      const Value member{layers.all[number].path.front()};
      const Sides sides = sides_of(out, rewriter.operands(member));
      const Value weights = peaks_along(out, sides.right, sides.axis);
      peaks = peaks ? Peaks{peaks->activations, map(out, Max, {peaks->weights, weights})}
                    : Peaks{rewriter(calibration), weights};
    }
    return peaks;
  };
  CalibratedImages images;
  const auto for_layers = [&](Rewriter& rewriter, int number, const Node& node) {
    const Choice& choice = choices[number];
    Values operands;
    for (const Value operand : node.operands) operands.push_back(rewriter(operand));
    Graph& out = rewriter.graph();
    if (choice.scheme == nullptr && !choice.sparse) return out.add(node.operation, operands);
    const Layer& layer = layers.all[number];
    if (layer.is_table) return quantize_table(out, node, operands, choice.scheme->weights);
    if (layer.is_convolution) {
      return is_static(choice) ? images.convolve(out, *node.as<op::Convolution>(), operands,
                                                 rewriter(calibrations.at(number)), layer.is_thin)
                               : quantize_convolution(out, node.operation, operands);
    }
    return quantize_matmul(
        out, node, operands, choice,
        is_static(choice) ? peaks_of(rewriter, layer.family) : std::nullopt,
        choice.is_adjusted ? std::optional(rewriter(adjustments.at(number))) : std::nullopt);
  };
  return rewrite_layers(extended, layers, for_layers, [&](Rewriter& rewriter, Value value) {
    return extended[value].is(Add) ? images.add_shortcut(rewriter.graph(), rewriter.operands(value))
                                   : std::nullopt;
  });
}

Graph observe(const Graph& graph, const Layers& layers, bool with_activations) {
  Graph observed = graph;
  for (int number = 0; const Layer& layer : layers.all) {
    const bool leads = layer.family == number++;
    if (!layer.can_be_observed()) continue;
    const Value activations = graph[Value{layer.path.front()}].operands[0];
    const int axis = layer.is_convolution ? 1 : graph.rank(activations) - 1;
    observed.add_output(peaks_along(observed, activations, axis), {1});
    const Extent rows = floor_div(product(graph.shape(activations)), layer.channels);
    observed.add_output(observed.add(op::Size{rows}), {});
    if (with_activations && leads && layer.can_be_adjusted()) {
      observed.add_output(build::reshape(observed, activations, {rows, layer.channels}),
                          {layer.channels, 1});
    }
  }
  return observed;
}

Graph describe_rounding(const Graph& graph, const Layers& layers, int layer, const Scheme& scheme) {
  check_choice(layers.all.at(layer), {.scheme = &scheme, .is_adjusted = true});
  Graph flat = layers.flat;
  Sides sides = sides_of(flat, layers.node(layers.all[layer]).operands);
  std::optional<Peaks> none;
  const std::optional<Outliers> outliers = take_outliers(flat, sides, scheme, none);
  const Encoded encoded = encode_in_groups(flat, scheme.weights, sides.right, 0, scheme.group);
  const Value errors = map(flat, Sub, {sides.right, build::decode(flat, encoded)});
  const Value ones = build::full(flat, {depth_of(flat, sides)}, Scalar::real(DType::F32, 1));
  const Values results{encoded.codes, map(flat, Div, {errors, encoded.scales}), encoded.scales,
                       outliers ? outliers->mask : ones};

  auto [description, inputs] = with_same_inputs(graph, layers);
  for (const Value each : copy_nodes(description, flat, results, inputs)) {
    description.add_output(each, row_major_strides(description.shape(each)));
  }
  return std::move(description);
}

Graph check_pruning(const Graph& graph, const Layers& layers) {
  auto [check, inputs] = with_same_inputs(graph, layers);
  Values verdicts;
  for (const Layer& layer : layers.all) {
    Value changes = build::constant(check, DType::Bool, 0);
    if (!layer.is_convolution && !layer.is_table) {
      const Value stored = without_broadcast(layers.flat, layers.node(layer).operands[1]);
      const Value weights = copy_nodes(check, layers.flat, {stored}, inputs).front();
      const Value filled = fill_fours(check, weights, check.rank(weights) - 2);
      const Value differs = map(check, NotEqual, {pruned(check, weights), filled});
      changes = build::reduce(check, Max, differs, build::all_axes(check.rank(differs)));
    }
    verdicts.push_back(build::reshape(check, changes, {1}));
  }
  check.add_output(build::concat(check, verdicts, 0), {1});
  return std::move(check);
}

}  // namespace vitrify::passes

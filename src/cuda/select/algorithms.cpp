#include "cuda/select/algorithms.h"

#include <algorithm>

#include "cuda/schedule/schedule.h"
#include "cuda/select/operations.h"
#include "graph/analysis.h"
#include "graph/build.h"
#include "graph/rewrite.h"
#include "graph/views.h"
#include "passes/expand_encodings.h"
#include "passes/select.h"

namespace vitrify::cuda {
namespace {

/// A reduction with fewer results leaves a large card short of blocks.
constexpr int64_t enough_results = 256;
/// Two 16-byte loads of halves for each thread of a block.
constexpr int64_t least_part = 4096;

/// `value` in `half`, if it only shows or moves what that type holds exactly.
std::optional<Value> narrowed(Graph& graph, Value value, DType half) {
  Node node = graph[value];
  if (node.type.dtype == half) return value;
  if (size_in_bytes(node.type.dtype) == 1) return build::cast(graph, value, half);
  if (is_widening_cast(graph, node)) return narrowed(graph, node.operands[0], half);
  if (auto* pad = std::get_if<op::Pad>(&node.operation)) {
    if (pad->fill != Scalar::integer(node.type.dtype, 0)) return std::nullopt;
    pad->fill = Scalar::integer(half, 0);
  } else if (!is_view(node) && !node.is<op::Concat, op::Materialize>()) {
    return std::nullopt;
  }
  for (Value& operand : node.operands) {
    const std::optional<Value> narrow = narrowed(graph, operand, half);
    if (!narrow) return std::nullopt;
    operand = *narrow;
  }
  return graph.add(node.operation, node.operands);
}

/// A product's operands in the narrowest type that its kernel has and that loses nothing.
Values as_multiplied(Graph& graph, Values operands) {
  const DType dtype = graph.dtype(operands[0]);
  if (dtype != DType::F32) {
    // The low bits of a sum do not depend on its width.
    const DType wide = size_in_bytes(dtype) < 4 ? DType::I32 : dtype;
    for (Value& operand : operands) operand = build::cast(graph, operand, wide);
    return operands;
  }
  for (const DType half : {DType::F16, DType::BF16}) {
    Values narrow;
    for (const Value operand : operands) {
      if (const std::optional<Value> each = narrowed(graph, operand, half)) narrow.push_back(*each);
    }
    if (narrow.size() == operands.size()) return narrow;
  }
  return operands;
}

/// Joined layers end in slices, each of which is then rounded to 16 bits. Rounded first, in the
/// product's epilogue, the whole is stored narrow and the slices are read where they lie.
Graph round_before_slicing(const Graph& graph) {
  const PerValue<Uses> uses = find_uses(graph);
  return Rewriter::run(graph, [&](Rewriter& rewriter, Value value) -> std::optional<Value> {
    const Node& node = graph[value];
    if (!node.is(ElementOp::Cast) || !is_half(node.type.dtype)) return std::nullopt;
    const Node& slice = graph[node.operands[0]];
    if (!slice.is<op::Slice>() || !graph[slice.operands[0]].is<op::Matmul>() ||
        uses[node.operands[0]].count() > 1) {
      return std::nullopt;
    }
    Graph& out = rewriter.graph();
    return out.add(slice.operation,
                   {build::cast(out, rewriter(slice.operands[0]), node.type.dtype)});
  });
}

class Selector {
 public:
  Selector(const Graph& old, const Target& target) : old_(old), target_(target) {}

  std::optional<Value> select(Graph& graph, Value old, const Values& operands) {
    const Node& node = old_[old];
    if (const auto* reduce = node.as<op::Reduce>()) {
      return passes::reduce_in_parts(graph, *reduce, operands[0], enough_results, least_part);
    }
    if (const auto* attention = node.as<op::Attention>())
      return attend(graph, *attention, operands);
    const auto* convolution = node.as<op::Convolution>();
    const Value result =
        convolution ? convolve(graph, *convolution, operands[0], operands[1], node.type.shape)
                    : multiply(graph, operands[0], operands[1], target_.tf32_matmul);
    return build::cast(graph, result, node.type.dtype);
  }

 private:
  /// Whether a value of the new graph comes from weights and constants alone.
  bool is_from_weights(const Graph& graph, Value value) {
    while (std::ssize(from_weights_) <= value.index) {
      const Node& node = graph[{static_cast<int>(from_weights_.size())}];
      const auto* input = node.as<op::Input>();
      from_weights_.push_back(input ? graph.inputs()[input->position].is_weight
                                    : std::ranges::all_of(node.operands, [&](Value v) -> bool {
                                        return from_weights_[v.index];
                                      }));
    }
    return from_weights_[value.index];
  }

  static bool is_read_in_place(const Graph& graph, Value matrix) {
    Shape index = generic_index(graph.shape(matrix));
    Value source = matrix;
    for (; is_view(graph[source]); source = graph[source].operands[0]) {
      index = source_index(graph, graph[source], index);
    }
    const auto* input = graph[source].as<op::Input>();
    return input &&
           lies_in_chunks(graph[matrix].type, dot(index, graph.inputs()[input->position].strides));
  }

  static Value in_whole_chunks(Graph& graph, Value value) {
    const int length = chunk_length(graph.dtype(value));
    if (divide_exactly(graph.shape(value).back(), length)) return value;
    return graph.add(op::Materialize{},
                     {build::pad_to_multiple(graph, value, graph.rank(value) - 1, length)});
  }

  /// Fusion lays out an activation as its reader needs it, but a weight must be asked for here.
  Value as_matrix(Graph& graph, Value matrix) {
    Shape shape = graph.shape(matrix);
    Value once = in_whole_chunks(graph, passes::without_repeats(graph, matrix));
    if (is_from_weights(graph, once) && !graph[once].is<op::Materialize>() &&
        !is_read_in_place(graph, once)) {
      once = graph.add(op::Materialize{}, {once});
    }
    if (without_views(graph, once) == without_views(graph, matrix)) return matrix;
    shape.back() = graph.shape(once).back();
    return build::broadcast(graph, once, shape);
  }

  Value multiply(Graph& graph, Value left, Value right, bool tf32) {
    const int last = graph.rank(left) - 1;
    const Values sides = as_multiplied(graph, {left, right});
    const Value by_row = as_matrix(graph, sides[0]);
    const Value by_column = as_matrix(graph, build::move_axis(graph, sides[1], last, last - 1));
    return graph.add(operation(Matmul{tf32 && graph.dtype(by_row) == DType::F32}),
                     {by_row, by_column});
  }

  /// Each channel on its own: a sum over the taps, with threads along the channels.
  static Value depthwise(Graph& graph, const op::Convolution& geometry, Value images,
                         Value filters) {
    const int spatial = graph.rank(images) - 2;
    const DType dtype = graph.dtype(images);
    Shape before(spatial + 2, 0);
    Shape after = before;
    std::ranges::copy(geometry.before, before.begin() + 1);
    std::ranges::copy(geometry.after, after.begin() + 1);
    images = graph.add(op::Materialize{},
                       {build::pad(graph, images, before, after, Scalar::integer(dtype, 0))});
    const Value windows = passes::windows_of(graph, geometry, images, graph.shape(filters));
    const Value by_tap =
        graph.add(op::Materialize{}, {build::move_axis(graph, filters, 0, spatial + 1)});
    const Value terms = build::map(graph, ElementOp::Mul,
                                   {build::cast(graph, windows, sum_dtype(dtype)),
                                    build::cast(graph, by_tap, sum_dtype(dtype))});
    Axes taps = build::all_axes(spatial);
    for (int& axis : taps) axis += spatial + 1;
    return build::reduce(graph, ElementOp::Add, terms, taps);
  }

  Value implicit_gemm(Graph& graph, const op::Convolution& geometry, Value images, Value filters,
                      const Shape& positions) {
    const int last = graph.rank(images) - 1;
    const Shape filter = graph.shape(filters);
    const Shape taps(filter.begin() + 2, filter.end());
    Shape grouped = graph.shape(images);
    grouped.back() = geometry.groups;
    grouped.push_back(filter[1]);
    images = in_whole_chunks(graph, build::reshape(graph, images, grouped));
    filters = in_whole_chunks(graph, build::move_axis(graph, filters, 1, last));
    filters = build::reshape(graph, filters,
                             {geometry.groups, floor_div(filter[0], geometry.groups),
                              product(taps) * graph.shape(images).back()});
    const bool tf32 = target_.tf32_convolution && graph.dtype(images) == DType::F32;
    return graph.add(operation(Convolution{geometry, taps, positions, tf32}),
                     {images, as_matrix(graph, filters)});
  }

  /// The result is a view of channels-last memory, and what follows inherits that.
  Value convolve(Graph& graph, const op::Convolution& geometry, Value input, Value weights,
                 Shape result) {
    const int last = graph.rank(input) - 1;
    const Values sides = as_multiplied(graph, {input, weights});
    const Value images = build::move_axis(graph, sides[0], 1, last);
    const Shape filter = graph.shape(weights);
    const Value sums =
        filter[0] == geometry.groups && filter[1] == 1
            ? depthwise(graph, geometry, images, sides[1])
            : implicit_gemm(graph, geometry, images, sides[1], {result.begin() + 2, result.end()});
    std::rotate(result.begin() + 1, result.begin() + 2, result.end());
    return build::move_axis(graph, build::reshape(graph, sums, result), last, 1);
  }

  Value attend(Graph& graph, const op::Attention& attention, const Values& operands) {
    const int last = graph.rank(operands[0]) - 1;
    Values sides = as_multiplied(graph, {operands.begin(), operands.begin() + 3});
    const Extent columns = graph.shape(sides[2]).back();
    if (!attention_tile(target_, graph.dtype(sides[0]), graph.shape(sides[0]).back(), columns, 1)) {
      // No block could hold such a head, so the scores are stored.
      const Value keys = build::move_axis(graph, operands[1], last, last - 1);
      Shape shape = graph.shape(operands[0]);
      shape.back() = graph.shape(keys).back();
      const Value scores = graph.shape(operands[0]).back() == 0
                               ? build::full(graph, shape, Scalar::integer(graph.dtype(keys), 0))
                               : multiply(graph, operands[0], keys, false);
      return multiply(graph, passes::attention_weights(graph, attention, operands, scores),
                      operands[2], false);
    }
    for (Value& side : sides) side = as_matrix(graph, side);
    sides.insert(sides.end(), operands.begin() + 3, operands.end());
    return build::slice(graph, graph.add(operation(Attention{attention}), sides), last, 0, columns);
  }

  const Graph& old_;
  const Target& target_;
  std::vector<bool> from_weights_;
};

}  // namespace

Graph choose_algorithms(const Graph& graph, const Target& target) {
  const Graph plain = round_before_slicing(passes::expand_encodings(graph));
  Selector selector(plain, target);
  return passes::select_algorithms(plain, std::bind_front(&Selector::select, &selector));
}

Graph with_unaligned_inputs(const Graph& graph, const std::map<int, int64_t>& leads) {
  // The input becomes the second of two tensors that lie `lead` apart. The first is never read.
  Graph result = graph.with_same_sizes();
  std::map<Value, Value> inputs;
  for (int position = 0; const Input& input : graph.inputs()) {
    Type type = graph[input.value].type;
    Shape strides = input.strides;
    if (const auto lead = leads.find(position++); lead != leads.end()) {
      type.shape.insert(type.shape.begin(), 2);
      strides.insert(strides.begin(), lead->second);
    }
    inputs[input.value] = result.add_input(type, strides, input.is_weight);
  }
  for (const auto& [position, lead] : leads) {
    const Value old = graph.inputs()[position].value;
    inputs[old] =
        build::reshape(result, build::slice(result, inputs[old], 0, 1, 1), graph.shape(old));
  }
  return with_copy_of(std::move(result), graph, inputs);
}

}  // namespace vitrify::cuda

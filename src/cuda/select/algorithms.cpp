#include "cuda/select/algorithms.h"

#include <algorithm>

#include "cuda/select/assemblies.h"
#include "cuda/select/gates.h"
#include "cuda/select/products.h"
#include "graph/build.h"
#include "graph/rewrite.h"
#include "graph/views.h"
#include "passes/expand_encodings.h"
#include "passes/select.h"
#include "passes/simplify.h"

namespace vitrify::cuda {
namespace {

/// A reduction with fewer results leaves a large card short of blocks.
constexpr int64_t enough_results = 256;
/// Two 16-byte loads of halves for each thread of a block.
constexpr int64_t least_part = 4096;
/// Down columns only eight threads share a result, so far more results are needed.
constexpr int64_t enough_columns = 16384;
constexpr int64_t column_parts = 64;
constexpr int64_t least_column_part = 64;

std::optional<Value> in_parts(Graph& graph, const op::Reduce& reduce, Value operand) {
  const int last = graph.rank(operand) - 1;
  if (const auto few = passes::reduce_in_parts(graph, reduce, operand, enough_results,
                                               enough_results, least_part)) {
    return few;
  }
  if (last < 0 || std::ranges::count(reduce.axes, last) > 0 || graph.shape(operand)[last] == 1)
    return std::nullopt;
  return passes::reduce_in_parts(graph, reduce, operand, enough_columns, column_parts,
                                 least_column_part);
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
  Selector(const Graph& old, const Target& target)
      : old_(old), uses_(find_uses(old)), gated_(find_gated(old)), selection_(target) {}

  std::optional<Value> select(Graph& graph, Value old, const Values& operands) {
    const Node& node = old_[old];
    if (const auto* reduce = node.as<op::Reduce>()) {
      return in_parts(graph, *reduce, operands[0]);
    }
    if (const auto* attention = node.as<op::Attention>())
      return attend(selection_, graph, *attention, operands);
    const auto* convolution = node.as<op::Convolution>();
    const Value result =
        convolution
            ? convolve(selection_, graph, *convolution, operands[0], operands[1], node.type.shape)
            : multiply(
                  selection_, graph, operands[0], operands[1],
                  {selection_.target().tf32_matmul, surrounding_half(old), gated_.contains(old)});
    return build::cast(graph, result, node.type.dtype);
  }

 private:
  /// The 16-bit type from which a layer's activations were widened, if its result goes back to it.
  /// Quantizing puts its own work between, with the activations as the first operand.
  std::optional<DType> surrounding_half(Value layer) const {
    Value before = old_[layer].operands[0];
    while (!is_half(old_.dtype(before)) &&
           (is_view(old_[before]) || old_[before].is<op::Map, op::Decode, op::Pad>())) {
      before = old_[before].operands[0];
    }
    Value after = layer;
    while (uses_[after].nodes.size() == 1 && !old_[after].is(ElementOp::Cast) &&
           (after == layer || is_view(old_[after]) || old_[after].is(ElementOp::Add))) {
      after = uses_[after].nodes[0];
    }
    const DType dtype = old_.dtype(before);
    return is_half(dtype) && old_.dtype(after) == dtype ? std::optional(dtype) : std::nullopt;
  }

  const Graph& old_;
  PerValue<Uses> uses_;
  std::set<Value> gated_;
  Selection selection_;
};

}  // namespace

Graph choose_algorithms(const Graph& graph, const Target& target, const Referee& referee) {
  Graph plain = round_before_slicing(graph);
  // Simplifying drops the casts to float32 and back, after the library's results.
  if (referee) plain = passes::simplify(hold_contests(plain, referee));
  plain = lighten_assemblies(fold_gates(plain));
  Selector selector(plain, target);
  return passes::expand_encodings(
      passes::select_algorithms(plain, std::bind_front(&Selector::select, &selector)));
}

bool has_serial_work(const Graph& graph) {
  // From about here on, an H100 takes longer than leaving a segment for PyTorch's kernel does.
  constexpr int64_t most_updates = 256;
  constexpr int64_t longest_sort = 2048;
  for (const Value value : graph.values()) {
    const Node& node = graph[value];
    const auto* sort = node.as<op::Sort>();
    if (sort && graph.estimate(graph.shape(node.operands[0])[sort->axis]) > longest_sort)
      return true;
    if (!node.is<op::Scatter>()) continue;
    Extent updates = 1;
    for (int axis = 0; const Extent& size : graph.shape(node.operands[1])) {
      if (updates_may_meet(graph, node, axis++)) updates *= size;
    }
    if (graph.estimate(updates) > most_updates) return true;
  }
  return false;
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

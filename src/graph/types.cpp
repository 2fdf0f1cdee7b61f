#include "graph/types.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "graph/build.h"
#include "graph/print.h"
#include "graph/regions.h"

namespace vitrify {
namespace {

/// One rule for each operation.
class Rules {
 public:
  Rules(Graph& graph, const Values& operands) : graph_(graph), operands_(operands) {
    for (const Value operand : operands) {
      require(operand.index >= 0 && operand.index < graph.size(), "an operand is not yet defined");
      in_.push_back(graph[operand].type);
    }
  }

  Type operator()(const op::Input& input) {
    count(0);
    for (const Extent& size : input.type.shape) not_negative(size);
    return input.type;
  }

  Type operator()(const op::Constant& constant) {
    count(0);
    return {constant.value.dtype(), {}};
  }

  Type operator()(const op::Size& /*size*/) {
    count(0);
    return {DType::I64, {}};
  }

  Type operator()(const op::Iota& iota) {
    count(0);
    not_negative(iota.length);
    return {DType::I64, {iota.length}};
  }

  Type operator()(const op::Map& map) {
    const ElementOpInfo& function = info(map.function);
    count(function.arity);
    const DType dtype = in_.back().dtype;
    require(function.accepts(dtype), "{} does not take {}", function.name, name(dtype));
    for (size_t i = 0; i < in_.size(); ++i) {
      const bool is_condition = map.function == ElementOp::Select && i == 0;
      require(in_[i].dtype == (is_condition ? DType::Bool : dtype), "the dtypes do not match");
      same_shape(in_[i].shape, in_[0].shape);
    }
    const bool keeps_bits = size_in_bytes(map.dtype) == size_in_bytes(dtype) &&
                            map.dtype != DType::Bool && dtype != DType::Bool;
    require(map.function == ElementOp::Cast || map.dtype == result_dtype(map.function, dtype) ||
                (map.function == ElementOp::BitCast && keeps_bits),
            "{} cannot give {}", function.name, name(map.dtype));
    return {map.dtype, in_[0].shape};
  }

  Type operator()(const op::Reshape& reshape) {
    count(1);
    for (const Extent& size : reshape.shape) not_negative(size);
    graph_.require_equal(product(reshape.shape), product(in_[0].shape), "the number of elements");
    return {in_[0].dtype, reshape.shape};
  }

  Type operator()(const op::Permute& permute) {
    count(1);
    require(std::ranges::is_permutation(permute.order, build::all_axes(in_[0].rank())),
            "the order does not name each axis once");
    Type result{in_[0].dtype, {}};
    for (const int axis : permute.order) result.shape.push_back(in_[0].shape[axis]);
    return result;
  }

  Type operator()(const op::Broadcast& broadcast) {
    count(1);
    require(broadcast.shape.size() == in_[0].shape.size(), "the rank must stay");
    for (size_t axis = 0; axis < broadcast.shape.size(); ++axis) {
      not_negative(broadcast.shape[axis]);
      if (in_[0].shape[axis] != 1) same_size(in_[0].shape[axis], broadcast.shape[axis]);
    }
    return {in_[0].dtype, broadcast.shape};
  }

  Type operator()(const op::Slice& slice) {
    count(1);
    Extent& size = size_at(slice.axis);
    not_negative(slice.length);
    within(size, slice.start, slice.length, slice.step);
    size = slice.length;
    return in_[0];
  }

  Type operator()(const op::Extend& extend) {
    count(1);
    Extent& size = size_at(extend.axis);
    not_negative(extend.before);
    not_negative(extend.after);
    graph_.require_less_equal(min(extend.before + extend.after, 1), size, "an edge to repeat");
    size += extend.before + extend.after;
    return in_[0];
  }

  Type operator()(const op::Unfold& unfold) {
    count(1);
    Extent& size = size_at(unfold.axis);
    size = windows(size, unfold.size, unfold.stride, unfold.dilation);
    in_[0].shape.push_back(unfold.size);
    return in_[0];
  }

  Type operator()(const op::Pad& pad) {
    count(1);
    Type result = in_[0];
    require(pad.before.size() == result.shape.size() && pad.after.size() == result.shape.size(),
            "each axis needs its two amounts");
    require(pad.fill.dtype() == result.dtype, "the fill has another dtype");
    for (size_t axis = 0; axis < result.shape.size(); ++axis) {
      not_negative(pad.before[axis]);
      not_negative(pad.after[axis]);
      result.shape[axis] += pad.before[axis] + pad.after[axis];
    }
    return result;
  }

  Type operator()(const op::Concat& concat) {
    require(!in_.empty(), "there is no operand");
    Extent total = size_at(concat.axis);
    same_dtype_and_rank(in_.size());
    for (size_t i = 1; i < in_.size(); ++i) {
      total += std::exchange(in_[i].shape[concat.axis], in_[0].shape[concat.axis]);
      same_shape(in_[i].shape, in_[0].shape);
    }
    size_at(concat.axis) = std::move(total);
    return in_[0];
  }

  Type operator()(const op::Gather& gather) {
    require(std::ranges::count(gather.from, op::Gather::indexed) > 0, "no axis is indexed");
    indices(gather.from, 1);
    const Shape& shape = in_[1].shape;
    for (size_t axis = 0; axis < gather.from.size(); ++axis) {
      if (gather.from[axis] == op::Gather::indexed) continue;
      graph_.require_less_equal(shape[gather.from[axis]], in_[0].shape[axis], "a gathered axis");
    }
    return {in_[0].dtype, shape};
  }

  Type operator()(const op::Scatter& scatter) {
    indices(scatter.from, 2);
    const size_t rank = scatter.from.size();
    require(in_[1].dtype == in_[0].dtype, "the dtypes do not match");
    require(scatter.starts.size() == rank && scatter.steps.size() == rank,
            "each axis needs its start and its step");
    if (scatter.function) fold(*scatter.function);
    for (size_t axis = 0; axis < rank; ++axis) {
      const int from = scatter.from[axis];
      if (from == op::Gather::indexed) continue;
      require(std::ranges::count(scatter.from, from) == 1, "axis {} is followed twice", from);
      require(scatter.steps[axis] != 0, "a step is zero");
      within(in_[0].shape[axis], scatter.starts[axis], in_[1].shape[from], scatter.steps[axis]);
    }
    return in_[0];
  }

  Type operator()(const op::Sort& sort) {
    count(1);
    Extent& size = size_at(sort.axis);
    not_negative(sort.count);
    graph_.require_less_equal(sort.count, size, "the elements to select");
    size = sort.count;
    return {DType::I64, in_[0].shape};
  }

  Type operator()(const op::Decode& decode) {
    count(2, 3);
    const FormatInfo& format = info(decode.format);
    require(in_[0].dtype == format.dtype || in_[0].dtype == DType::U8, "{} is not held as {}",
            format.name, name(in_[0].dtype));
    require(decode.zero == 0 || (format.is_integer() && decode.zero >= -128 && decode.zero < 256),
            "{} cannot be the zero of {}", decode.zero, format.name);
    for (size_t i = 1; i < in_.size(); ++i) {
      require(in_[i].dtype == DType::F32, "scales and offsets must be float32");
      same_shape(in_[i].shape, in_[0].shape);
    }
    return {DType::F32, in_[0].shape};
  }

  Type operator()(const op::Spread& /*spread*/) {
    count(2);
    require(in_[1].dtype == DType::U8, "the places must be uint8");
    same_shape(in_[1].shape, in_[0].shape);
    Extent& rows = size_at(in_[0].rank() - 2);
    graph_.require_equal(mod(rows, 2), 0, "the rows left by the pairs");
    rows *= 2;
    return in_[0];
  }

  Type operator()(const op::Reduce& reduce) {
    count(1);
    fold(reduce.function);
    require(!reduce.axes.empty(), "there is no axis to reduce");
    require(std::ranges::adjacent_find(reduce.axes, std::greater_equal()) == reduce.axes.end(),
            "the axes must ascend");
    for (const int axis : reduce.axes) size_at(axis) = 1;
    return in_[0];
  }

  Type operator()(const op::ReduceRanges& reduce) {
    count(3);
    fold(reduce.function);
    require(in_[1].dtype == DType::I64 && in_[2].dtype == DType::I64 && in_[1].rank() == 1,
            "the ends of the ranges must be int64 vectors");
    same_shape(in_[2].shape, in_[1].shape);
    size_at(reduce.axis) = in_[1].shape[0];
    return in_[0];
  }

  Type operator()(const op::Matmul& /*matmul*/) {
    count(2, 3);
    same_dtype_and_rank(2);
    const Shape& right = in_[1].shape;
    require(right.size() >= 2, "the operands must be matrices");
    same_size(in_[0].shape.back(), right[right.size() - 2]);
    bias(right.back());
    return batched_product(1, right.back());
  }

  Type operator()(const op::Convolution& convolution) {
    count(2, 3);
    same_dtype_and_rank(2);
    const Shape& weights = in_[1].shape;
    const size_t spatial = convolution.strides.size();
    require(weights.size() == spatial + 2 && convolution.dilations.size() == spatial &&
                convolution.before.size() == spatial && convolution.after.size() == spatial,
            "each spatial axis needs a stride, a dilation and its padding");
    require(convolution.groups > 0, "there must be a group");
    require(info(ElementOp::MulAdd).accepts(in_[0].dtype), "the dtype has no arithmetic");
    same_size(in_[0].shape[1], weights[1] * convolution.groups);
    graph_.require_equal(mod(weights[0], convolution.groups), 0, "the channels left by the groups");
    bias(weights[0]);
    Type result = in_[0];
    result.shape[1] = weights[0];
    for (size_t i = 0; i < spatial; ++i) {
      require(convolution.before[i] >= 0 && convolution.after[i] >= 0, "the padding is negative");
      Extent& size = result.shape[i + 2];
      size = windows(size + convolution.before[i] + convolution.after[i], weights[i + 2],
                     convolution.strides[i], convolution.dilations[i]);
    }
    return result;
  }

  Type operator()(const op::Attention& attention) {
    count(3, 4);
    same_dtype_and_rank(in_.size());
    require(is_float(in_[0].dtype) && attention.scale.dtype() == in_[0].dtype && in_[0].rank() >= 2,
            "the operands must be float matrices, and the scale of their dtype");
    const int rows = in_[0].rank() - 2;
    same_size(in_[0].shape.back(), in_[1].shape.back());
    same_size(in_[1].shape[rows], in_[2].shape[rows]);
    const Type scores = batched_product(1, in_[1].shape[rows]);
    if (in_.size() == 4) same_shape(in_[3].shape, scores.shape);
    return batched_product(2, in_[2].shape.back());
  }

  Type operator()(const op::Parameter& parameter) {
    count(0);
    return parameter.type;
  }

  Type operator()(const op::Branch& branch) {
    Type nothing = control({branch.then, branch.otherwise}, 1);
    const std::vector<Type> first = result_types(*branch.then);
    const std::vector<Type> second = result_types(*branch.otherwise);
    require(first.size() == second.size(), "the sides have different numbers of results");
    for (const Region& side : {branch.then, branch.otherwise}) {
      for (const Output& output : side->outputs()) {
        require(!output.overwrites, "a side cannot overwrite its input");
      }
    }
    for (size_t i = 0; i < first.size(); ++i) require_same_type(graph_, first[i], second[i]);
    return nothing;
  }

  Type operator()(const op::Loop& loop) {
    Type nothing = control({loop.body}, 0);
    require(!loop.body->outputs().empty(), "the condition must be carried");
    for (int position = 0; const Output& output : loop.body->outputs()) {
      require(output.overwrites == position++, "each output must overwrite its input");
    }
    return nothing;
  }

  Type operator()(const op::Item& item) {
    count(1);
    const std::vector<Region> regions = regions_of(graph_[operands_[0]]);
    require(!regions.empty(), "only a branch or a loop has items");
    const std::vector<Type> results = result_types(*regions.front());
    require(item.position >= 0 && item.position < std::ssize(results), "there is no such item");
    return results[item.position];
  }

  Type operator()(const op::Target& own) { return own.definition->infer_type(graph_, in_); }

  Type operator()(const op::Materialize& /*materialize*/) {
    count(1);
    return in_[0];
  }

 private:
  void count(int least, int most = 0) const {
    const auto given = static_cast<int>(in_.size());
    require(given >= least && given <= std::max(least, most), "{} operands were expected", least);
  }

  void not_negative(const Extent& size) { graph_.require_less_equal(0, size, "a size"); }

  void within(const Extent& size, const Extent& start, const Extent& length, int64_t step) {
    // An empty slice touches nothing, wherever it starts.
    const Extent touches = min(length, 1);
    for (const Extent& end : {start, start + (length - 1) * step}) {
      graph_.require_less_equal(0, touches * end, "a slice's bounds");
      graph_.require_less_equal(touches * (end + 1), size, "a slice's bounds");
    }
  }

  void fold(ElementOp function) const {
    require(info(function).accepts(in_[0].dtype), "{} cannot be reduced with {}",
            name(in_[0].dtype), info(function).name);
    identity(function, in_[0].dtype);
  }

  /// The operands from `first` on index the first, and have the shape of the second.
  void indices(const Axes& from, int first) {
    count(first + static_cast<int>(std::ranges::count(from, op::Gather::indexed)));
    require(from.size() == in_[0].shape.size(), "each axis needs its source");
    for (size_t i = first; i < in_.size(); ++i) {
      require(in_[i].dtype == DType::I64, "indices must be int64");
      same_shape(in_[i].shape, in_[1].shape);
    }
    for (size_t axis = 0; axis < from.size(); ++axis) {
      require(from[axis] >= op::Gather::indexed && from[axis] < in_[1].rank(),
              "there is no axis {}", from[axis]);
      if (from[axis] != op::Gather::indexed) continue;
      // An index is clamped before it is used, so there must be an element to clamp it to.
      graph_.require_less_equal(min(product(in_[1].shape), 1), in_[0].shape[axis],
                                "an indexed axis");
    }
  }

  /// The first operand is a condition, and each region takes those from `first` on.
  Type control(const std::vector<Region>& regions, size_t first) {
    Type condition{DType::Bool, {}};
    require(!in_.empty() && in_[0] == condition, "the condition must be a bool of rank 0");
    for (const Region& region : regions) {
      require(region && region->inputs().size() + first == in_.size(),
              "a region needs one input for each operand");
      for (size_t i = first; const Input& input : region->inputs()) {
        require_same_type(graph_, in_[i++], (*region)[input.value].type);
      }
    }
    return condition;
  }

  static std::vector<Type> result_types(const Graph& region) {
    std::vector<Type> types;
    for (const Output& output : region.outputs()) types.push_back(region[output.value].type);
    return types;
  }

  void same_size(const Extent& a, const Extent& b) { graph_.require_equal(a, b, "matching sizes"); }

  void same_shape(const Shape& a, const Shape& b) {
    require(a.size() == b.size(), "the ranks do not match");
    for (size_t axis = 0; axis < a.size(); ++axis) same_size(a[axis], b[axis]);
  }

  void same_dtype_and_rank(size_t leading) const {
    for (size_t i = 1; i < leading; ++i) {
      require(in_[i].dtype == in_[0].dtype, "the dtypes do not match");
      require(in_[i].rank() == in_[0].rank(), "the ranks do not match");
    }
  }

  /// An axis of the first operand, which the rule then edits into the result.
  Extent& size_at(int axis) {
    require(axis >= 0 && axis < in_[0].rank(), "there is no axis {}", axis);
    return in_[0].shape[axis];
  }

  void bias(const Extent& length) {
    if (in_.size() < 3) return;
    require(in_[2].dtype == in_[0].dtype, "the bias has another dtype");
    same_shape(in_[2].shape, {length});
  }

  /// The first operand with `columns` columns, once operand `other` is seen to share its batch.
  Type batched_product(int other, const Extent& columns) {
    require(info(ElementOp::MulAdd).accepts(in_[0].dtype), "the dtype has no arithmetic");
    Type result = in_[0];
    for (int axis = 0; axis < result.rank() - 2; ++axis) {
      same_size(result.shape[axis], in_[other].shape[axis]);
    }
    result.shape.back() = columns;
    return result;
  }

  Extent windows(const Extent& length, const Extent& size, const Extent& stride, int64_t dilation) {
    require(dilation > 0, "the dilation must be positive");
    graph_.require_less_equal(1, size, "a window's size");
    graph_.require_less_equal(1, stride, "a window's stride");
    const Extent span = (size - 1) * dilation + 1;
    graph_.require_less_equal(span, length, "a window within its input");
    return floor_div(length - span, stride) + 1;
  }

  Graph& graph_;
  const Values& operands_;
  std::vector<Type> in_;
};

}  // namespace

Type infer_type(Graph& graph, const Operation& operation, const Values& operands) {
  Rules rules(graph, operands);
  try {
    const auto is_control = [&](Value operand) {
      return graph[operand].is<op::Branch, op::Loop>();
    };
    require(
        std::holds_alternative<op::Item>(operation) || std::ranges::none_of(operands, is_control),
        "a branch or a loop has no value but its items");
    return std::visit(rules, operation);
  } catch (const Error& error) {
    const auto type_of = [&](Value operand) { return to_string(graph[operand].type); };
    fail(error.kind(), "{}({}): {}", name(operation), join(operands, ", ", type_of), error.what());
  }
}

void require_same_type(Graph& graph, const Type& a, const Type& b) {
  require(a.dtype == b.dtype && a.rank() == b.rank(), "{} is not {}", to_string(a), to_string(b));
  for (int axis = 0; axis < a.rank(); ++axis) {
    graph.require_equal(a.shape[axis], b.shape[axis], "matching sizes");
  }
}

void verify(const Graph& graph) {
  Graph copy = graph.with_same_sizes();
  for (const Value value : graph.values()) {
    const Node& node = graph[value];
    require(copy.add(node.operation, node.operands) == value, "%{} repeats an earlier node",
            value.index);
    require(copy[value].type == node.type, "%{} has the wrong type", value.index);
    for (const Region& region : regions_of(node)) verify(*region);
    if (const auto* input = node.as<op::Input>()) {
      require(static_cast<size_t>(input->position) < graph.inputs().size() &&
                  graph.inputs()[input->position].value == value,
              "%{} is not among the graph's inputs", value.index);
    }
  }
}

}  // namespace vitrify

#include "plan/step.h"

#include <algorithm>

#include "graph/views.h"
#include "plan/body.h"
#include "plan/layout.h"
#include "plan/loops.h"
#include "plan/schedule.h"
#include "plan/winograd.h"

namespace vitrify::plan {
namespace {

/// Beyond the axes of its result, a product has a variable for each of these.
enum ExtraVariable : uint8_t {
  Depth,
  Key,
  Panels,
  Tiles,
  Patch,
  Position,
  Source,
  ExtraVariables = Source + 3
};

/// Builds the kernel of one group.
class StepBuilder {
 public:
  StepBuilder(const Graph& graph, const Target& target, const Groups& groups, int group)
      : graph_(graph),
        target_(target),
        groups_(groups),
        group_(groups.groups[group]),
        rank_(static_cast<int>(group_.domain.size())),
        body_(graph, groups, group, rank_ + ExtraVariables),
        kernel_(body_.kernel()) {
    kernel_.skeleton = group_.skeleton;
  }

  /// Stores those members whose buffers are `needed`. Gives nothing if there is nothing to store.
  std::optional<Step> build(const std::vector<bool>& needed) {
    for (const Value member : group_.members) {
      const Fate& fate = groups_.fates[member];
      if (needed[fate.placement->buffer]) store({member, fate.index, *fate.placement});
    }
    for (const Write& write : group_.writes) {
      if (needed[write.to.buffer]) store(write);
    }
    if (group_.anchor && needed[group_.operands[0].buffer]) return build_scatter();
    if (kernel_.stores.empty()) return std::nullopt;

    switch (group_.skeleton) {
      case Skeleton::Loops: finish_loops(); break;
      case Skeleton::Tile: finish_tile(); break;
      case Skeleton::Attention: finish_attention(); break;
      case Skeleton::WinogradInput: finish_winograd_input(); break;
      case Skeleton::Winograd: finish_winograd(); break;
      case Skeleton::Sort: finish_sort(); break;
    }
    return step_for(group_.members);
  }

 private:
  std::optional<Step> step_for(const Values& values) {
    if (kernel_.task_count() == 0) return std::nullopt;
    return Step{std::move(kernel_), body_.buffers(), body_.origins(), values};
  }

  void store(const Write& write) {
    const Value* value = std::get_if<Value>(&write.source);
    if (value && product(graph_.shape(*value)) == 0) return;
    int result = 0;
    if (value) {
      result = body_.compute(*value, write.index);
    } else if (const Scalar* fill = std::get_if<Scalar>(&write.source)) {
      result = body_.add({instruction::Constant{*fill}, fill->dtype(), {}});
    } else {
      const auto& [placement, dtype] = std::get<Stored>(write.source);
      result = body_.load(body_.access(placement, dtype, write.index));
    }
    kernel_.stores.push_back(
        {body_.access(write.to, kernel_.body[result].dtype, write.index), result});
  }

  Extent add_loop(int variable, const Extent& extent, Role role) {
    return kernel_.loops.emplace_back(Loop{variable, extent, role}).index();
  }

  /// The domain's first `axes` axes that are not reduced, in the order of memory.
  void add_parallel_loops(int axes) {
    for (const int axis : group_.order) {
      if (axis < axes && std::ranges::count(group_.reduced, axis) == 0) {
        add_loop(axis, group_.domain[axis], Role::Parallel);
      }
    }
  }

  /// The batch's part of a product's index, followed by `rest`.
  Shape in_batch(const Shape& rest) const {
    Shape index = generic_index(group_.domain);
    index.resize(rank_ - 2);
    index.insert(index.end(), rest.begin(), rest.end());
    return index;
  }

  const Node& product_node() const { return graph_[group_.members.front()]; }

  void add_operand(const Shape& index) {
    const size_t position = kernel_.operands.size();
    const DType dtype = graph_.dtype(product_node().operands[position]);
    kernel_.operands.push_back(body_.access(group_.operands[position], dtype, index));
  }

  void finish_loops() {
    add_parallel_loops(rank_);
    if (kernel_.loops.empty()) add_loop(rank_, 1, Role::Parallel);
    for (const int axis : group_.order) {
      if (std::ranges::count(group_.reduced, axis) > 0) {
        add_loop(axis, group_.domain[axis], Role::Reduced);
      }
    }
    reshape_loops(kernel_);
    schedule_loops(kernel_, target_, graph_.hints());
  }

  /// An update whose index is out of range is aimed at element 0, and puts back what it finds.
  std::optional<Step> build_scatter() {
    const Node& node = graph_[*group_.anchor];
    const auto& scatter = std::get<op::Scatter>(node.operation);
    const DType dtype = node.type.dtype;
    const Shape index = generic_index(group_.domain);
    Shape target;
    std::vector<int> in_range;
    auto next = node.operands.begin() + 2;
    for (int axis = 0; axis < node.type.rank(); ++axis) {
      if (scatter.from[axis] != op::Gather::indexed) {
        target.push_back(scatter.starts[axis] + index[scatter.from[axis]] * scatter.steps[axis]);
        continue;
      }
      const int position = body_.compute(*next++, index);
      const auto [check, variable] = body_.bind(position, node.type.shape[axis]);
      in_range.push_back(
          body_.add({instruction::Apply{ElementOp::Equal}, DType::Bool, {check, position}}));
      target.push_back(variable);
    }
    const Access to = body_.access(group_.operands[0], dtype, target);
    int result = group_.operands.size() == 1
                     ? body_.compute(node.operands[1], index)
                     : body_.load(body_.access(group_.operands[1], dtype, index));
    if (scatter.function) {
      result = body_.add({instruction::Apply{*scatter.function}, dtype, {body_.load(to), result}});
    }
    for (const int check : in_range) {
      result = body_.add(
          {instruction::Apply{ElementOp::Select}, dtype, {check, result, body_.load(to)}});
    }
    kernel_.stores.push_back({to, result, body_.binds_of(to.offset)});

    for (int axis = 0; axis < rank_; ++axis) {
      if (std::ranges::count(scatter.from, axis) == 0)
        add_loop(axis, group_.domain[axis], Role::Serial);
    }
    add_loop(rank_, 1, Role::Parallel);
    for (const int axis : order_of(graph_, node.type.shape, group_.operands[0].offset)) {
      const int from = scatter.from[axis];
      if (from != op::Gather::indexed) add_loop(from, group_.domain[from], Role::Parallel);
    }
    reshape_loops(kernel_);
    schedule_loops(kernel_, target_, graph_.hints());
    return step_for({*group_.anchor});
  }

  void finish_sort() {
    const auto& sort = std::get<op::Sort>(product_node().operation);
    const Value keys = product_node().operands[0];
    Shape index = generic_index(group_.domain);
    for (int axis = 0; axis < rank_; ++axis) {
      if (axis != sort.axis) add_loop(axis, group_.domain[axis], Role::Parallel);
    }
    add_loop(sort.axis, sort.count, Role::Column);
    index[sort.axis] = add_loop(rank_ + Key, graph_.shape(keys)[sort.axis], Role::Key);
    kernel_.score = body_.compute(keys, index);
    kernel_.descending = sort.descending;
    kernel_.order = sort.order;
    reshape_loops(kernel_);
    schedule_sort(kernel_, graph_.hints());
  }

  void finish_tile() {
    const Packing& packing = kernel_.packing =
        std::get<op::PanelMatmul>(product_node().operation).packing;
    const Shape packed = graph_.shape(product_node().operands[1]);
    const Extent& rows = group_.domain[rank_ - 2];
    add_parallel_loops(rank_ - 2);
    add_loop(rank_ + Tiles, ceil_div(rows, target_.tile_rows(packing.dot)), Role::Tiles);
    const Extent panel = add_loop(rank_ + Panels, packed[rank_ - 2], Role::Panels);
    const Extent row = add_loop(rank_ - 2, rows, Role::Row);
    add_loop(rank_ - 1, group_.domain.back(), Role::Column);
    for (const int axis : group_.reduced) add_loop(axis, group_.domain[axis], Role::Reduced);
    const Extent step =
        add_loop(rank_ + Depth, floor_div(packed[rank_ - 1], packing.step_rows()), Role::Depth);
    const Extent depth = step * packing.step_depth();
    add_operand(in_batch({row, depth}));
    add_operand(in_batch({panel, step * packing.step_rows(), 0}));
    if (packing.has_side()) {
      const Extent side_row = packing.sparse ? step : floor_div(depth, packing.group) * 2;
      add_operand(in_batch({panel, side_row, 0}));
    }
    reshape_loops(kernel_);
    schedule_tile(kernel_, target_, graph_.hints());
  }

  void finish_attention() {
    const Node& node = product_node();
    const DType dtype = node.type.dtype;
    const Shape keys = graph_.shape(node.operands[1]);
    const Extent& queries = group_.domain[rank_ - 2];
    add_parallel_loops(rank_ - 2);
    add_loop(rank_ + Panels, ceil_div(queries, target_.panel_width(dtype)), Role::Panels);
    const Extent query = add_loop(rank_ - 2, queries, Role::Row);
    const Extent column = add_loop(rank_ - 1, group_.domain.back(), Role::Column);
    const Extent key = add_loop(rank_ + Key, keys[rank_ - 2], Role::Key);
    const Extent depth = add_loop(rank_ + Depth, keys.back(), Role::Depth);
    add_operand(in_batch({query, depth}));
    add_operand(in_batch({key, depth}));
    add_operand(in_batch({key, column}));

    const auto& attention = std::get<op::Attention>(node.operation);
    const auto apply = [&](ElementOp function, int a, int b) {
      return body_.add({instruction::Apply{function}, dtype, {a, b}});
    };
    const int score = body_.add({instruction::Score{}, dtype, {}});
    kernel_.score = apply(ElementOp::Mul, score,
                          body_.add({instruction::Constant{attention.scale}, dtype, {}}));
    if (node.operands.size() == 4) {
      kernel_.bias = body_.compute(node.operands[3], in_batch({query, key}));
      kernel_.score = apply(ElementOp::Add, kernel_.score, kernel_.bias);
    }
    if (attention.bias_hides && kernel_.bias >= 0) {
      const int limit = body_.add(
          {instruction::Constant{Scalar::real(dtype, op::Attention::hiding_bias)}, dtype, {}});
      const int hides =
          body_.add({instruction::Apply{ElementOp::LessEqual}, DType::Bool, {kernel_.bias, limit}});
      kernel_.score = body_.add(
          {instruction::Apply{ElementOp::Select}, dtype, {hides, kernel_.bias, kernel_.score}});
    }
    kernel_.zeros_if_blind = attention.zeros_if_blind;
    kernel_.causal = attention.causal;
    reshape_loops(kernel_);
    schedule_attention(kernel_, target_);
  }

  /// Makes the padded images the first operand.
  void add_source(const Extent& channel) {
    const Shape images = graph_.shape(product_node().operands[0]);
    Shape index;
    for (int axis = 0; axis < 3; ++axis) {
      index.push_back(add_loop(rank_ + Source + axis, images[axis], Role::Source));
    }
    index.push_back(channel);
    add_operand(index);
  }

  void finish_winograd_input() {
    kernel_.winograd = std::get<op::WinogradInput>(product_node().operation).form;
    const int step = winograd_form(kernel_.winograd).step;
    const Shape images = graph_.shape(product_node().operands[0]);
    add_loop(rank_ + Patch,
             images[0] * ceil_div(images[1] - 2, step) * ceil_div(images[2] - 2, step),
             Role::Patch);
    add_source(add_loop(rank_ + Depth, images[3], Role::Depth));
    kernel_.stores[0].access.offset = 0;
    schedule_winograd_input(kernel_, graph_.hints());
  }

  void finish_winograd() {
    kernel_.winograd = std::get<op::Winograd>(product_node().operation).form;
    const int patch = winograd_form(kernel_.winograd).patch;
    const Shape& result = group_.domain;
    const Shape packed = graph_.shape(product_node().operands[1]);
    const Extent patches = result[0] * ceil_div(result[1], patch) * ceil_div(result[2], patch);
    add_loop(rank_ + Tiles, ceil_div(patches, target_.isa.tile_rows), Role::Tiles);
    const Extent panel = add_loop(rank_ + Panels, packed[0], Role::Panels);
    const Extent position = add_loop(rank_ + Position, packed[1], Role::Position);
    add_loop(rank_ + Patch, patches, Role::Patch);
    for (int axis = 0; axis < 3; ++axis) add_loop(axis, result[axis], Role::Row);
    add_loop(3, result[3], Role::Column);
    const Extent channel = add_loop(rank_ + Depth, packed[2], Role::Depth);
    if (graph_[product_node().operands[0]].is<op::WinogradInput>()) {
      add_operand({0, 0});
    } else {
      add_source(channel);
    }
    add_operand({panel, position, channel, 0});
    schedule_winograd(kernel_, target_, graph_.hints());
  }

  const Graph& graph_;
  const Target& target_;
  const Groups& groups_;
  const Group& group_;
  int rank_;
  BodyBuilder body_;
  Kernel& kernel_;
};

}  // namespace

std::optional<Step> make_step(const Graph& graph, const Target& target, const Groups& groups,
                              int group, const std::vector<bool>& needed) {
  return StepBuilder(graph, target, groups, group).build(needed);
}

}  // namespace vitrify::plan

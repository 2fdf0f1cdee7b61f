#include "fusion/lower.h"

#include <algorithm>

#include "fusion/layout.h"
#include "fusion/product.h"
#include "graph/analysis.h"
#include "graph/views.h"
#include "kernel/loops.h"

namespace vitrify::fusion {

KernelBuilder::KernelBuilder(const Graph& graph, const Groups& groups, int group,
                             const Policy& policy)
    : graph_(graph),
      groups_(groups),
      group_(groups.groups[group]),
      policy_(policy),
      rank_(static_cast<int>(group_.domain.size())),
      body_(graph, groups, group, rank_ + spare_variables),
      kernel_(body_.kernel()) {}

std::optional<Step<Kernel>> KernelBuilder::lower(const std::vector<bool>& needed) {
  for (const Value member : group_.members) {
    const Assignment& assignment = groups_.assignments[member];
    if (needed[assignment.placement->buffer])
      store({member, assignment.index, *assignment.placement});
  }
  for (const Write& write : group_.writes) {
    if (needed[write.to.buffer]) store(write);
  }
  if (group_.anchor && needed[group_.operands[0].buffer]) {
    lower_scatter();
    return step_for({*group_.anchor});
  }
  if (kernel_.stores.empty()) return std::nullopt;
  if (group_.kind == Group::Kind::Loops) {
    lower_loops();
  } else if (group_.kind == Group::Kind::Sort) {
    lower_sort();
  } else if (group_.kind == Group::Kind::Ranges) {
    lower_ranges();
  } else if (const Product* own = as_product(product_node())) {
    kernel_.form = std::get<op::Target>(product_node().operation);
    own->lower(*this);
  } else {
    lower_attention(std::get<op::Attention>(product_node().operation));
  }
  return step_for(group_.members);
}

std::optional<Step<Kernel>> KernelBuilder::step_for(const Values& values) {
  if (kernel_.iterations({Role::Parallel}) == 0) return std::nullopt;
  return Step<Kernel>{{body_.buffers(), body_.origins(), values}, std::move(kernel_)};
}

void KernelBuilder::store(const Write& write) {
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

Extent KernelBuilder::add_loop(int variable, const Extent& extent, Role role) {
  return kernel_.loops.emplace_back(Loop{variable, extent, role}).index();
}

void KernelBuilder::add_parallel_loops(int axes) {
  for (const int axis : group_.order) {
    if (axis < axes && std::ranges::count(group_.reduced, axis) == 0) {
      add_loop(axis, group_.domain[axis], Role::Parallel);
    }
  }
}

Shape KernelBuilder::in_batch(const Shape& rest) const {
  Shape index = generic_index(group_.domain);
  index.resize(rank_ - 2);
  index.insert(index.end(), rest.begin(), rest.end());
  return index;
}

void KernelBuilder::add_reduced_loops() {
  for (const int axis : group_.order) {
    if (std::ranges::count(group_.reduced, axis) > 0)
      add_loop(axis, group_.domain[axis], Role::Reduced);
  }
}

void KernelBuilder::add_operand(const Shape& index) {
  const auto position = static_cast<int>(kernel_.operands.size());
  kernel_.operands.push_back(
      body_.access(group_.operands[position], operand(position).type.dtype, index));
}

void KernelBuilder::lower_loops() {
  add_parallel_loops(rank_);
  if (kernel_.loops.empty()) add_loop(rank_, 1, Role::Parallel);
  add_reduced_loops();
  reshape_loops(kernel_);
}

/// An update whose index is out of range is aimed at element 0, and puts back what it finds.
void KernelBuilder::lower_scatter() {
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
    result =
        body_.add({instruction::Apply{ElementOp::Select}, dtype, {check, result, body_.load(to)}});
  }
  kernel_.stores.push_back({to, result, body_.binds_of(to.offset)});

  for (int axis = 0; axis < rank_; ++axis) {
    if (std::ranges::count(scatter.from, axis) > 0) continue;
    const bool is_spread = policy_.spreads_updates && !updates_may_meet(graph_, node, axis);
    add_loop(axis, group_.domain[axis], is_spread ? Role::Parallel : Role::Serial);
  }
  add_loop(rank_, 1, Role::Parallel);
  for (const int axis : order_of(graph_, node.type.shape, group_.operands[0].offset)) {
    const int from = scatter.from[axis];
    if (from != op::Gather::indexed) add_loop(from, group_.domain[from], Role::Parallel);
  }
  reshape_loops(kernel_);
}

void KernelBuilder::lower_sort() {
  const auto& sort = std::get<op::Sort>(product_node().operation);
  Shape index = generic_index(group_.domain);
  for (int axis = 0; axis < rank_; ++axis) {
    if (axis != sort.axis) add_loop(axis, group_.domain[axis], Role::Parallel);
  }
  add_loop(sort.axis, sort.count, Role::Column);
  index[sort.axis] = add_loop(rank_ + 1, operand(0).type.shape[sort.axis], Role::Key);
  kernel_.form =
      form::Sort{body_.compute(product_node().operands[0], index), sort.descending, sort.order};
  reshape_loops(kernel_);
}

void KernelBuilder::lower_ranges() {
  const int axis = std::get<op::ReduceRanges>(product_node().operation).axis;
  add_parallel_loops(rank_);
  add_loop(range_variable(product_node()), operand(0).type.shape[axis], Role::Reduced);
  reshape_loops(kernel_);
}

int KernelBuilder::apply(ElementOp function, int a, int b) {
  return body_.add({instruction::Apply{function}, product_node().type.dtype, {a, b}});
}

void KernelBuilder::lower_attention(const op::Attention& attention) {
  const Shape& keys = operand(1).type.shape;
  add_parallel_loops(rank_ - 2);
  const Extent query = add_loop(rank_ - 2, group_.domain[rank_ - 2], Role::Row);
  const Extent column = add_loop(rank_ - 1, group_.domain.back(), Role::Column);
  const Extent key = add_loop(rank_ + 1, keys[rank_ - 2], Role::Key);
  const Extent depth = add_loop(rank_, keys.back(), Role::Depth);
  add_operand(in_batch({query, depth}));
  add_operand(in_batch({key, depth}));
  add_operand(in_batch({key, column}));
  lower_scores(attention, product_node().operands.size() == 4, in_batch({query, key}),
               std::identity());
}

void KernelBuilder::lower_scores(const op::Attention& attention, bool has_bias, const Shape& index,
                                 const std::function<int(int)>& decode) {
  const DType dtype = product_node().type.dtype;
  const int score = decode(body_.add({instruction::Score{}, dtype, {}}));
  const int scale = body_.add({instruction::Constant{attention.scale}, dtype, {}});
  form::Attention form{apply(ElementOp::Mul, score, scale), -1, attention.causal,
                       attention.zeros_if_blind};
  if (has_bias) {
    form.bias = compute(3, index);
    form.score = apply(ElementOp::Add, form.score, form.bias);
  }
  if (attention.bias_hides && form.bias >= 0) {
    const int limit = body_.add(
        {instruction::Constant{Scalar::real(dtype, op::Attention::hiding_bias)}, dtype, {}});
    const int hides =
        body_.add({instruction::Apply{ElementOp::LessEqual}, DType::Bool, {form.bias, limit}});
    form.score =
        body_.add({instruction::Apply{ElementOp::Select}, dtype, {hides, form.bias, form.score}});
  }
  kernel_.form = form;
  reshape_loops(kernel_);
}

}  // namespace vitrify::fusion

#include "fusion/layout.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "fusion/body.h"
#include "graph/build.h"
#include "graph/views.h"

namespace vitrify::fusion {
namespace {

using Strides = std::vector<double>;

/// The mean distance between neighbours along a variable that runs to `bound`, at typical sizes.
double mean_stride(const Graph& graph, const Extent& offset, int variable, const Extent& bound) {
  const int64_t last = std::max<int64_t>(graph.estimate(bound) - 1, 1);
  const Extent moving = terms_with(offset, {variable});
  const int64_t span = graph.estimate(moving.substitute(variable, last)) - graph.estimate(moving);
  return std::abs(static_cast<double>(span)) / static_cast<double>(last);
}

Strides mean_strides(const Graph& graph, const Shape& shape, const Extent& offset) {
  Strides strides;
  for (const Extent& size : shape) {
    strides.push_back(mean_stride(graph, offset, static_cast<int>(strides.size()), size));
  }
  return strides;
}

/// An axis that has no stride stays with the axis before it.
Axes order_by(Strides strides) {
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (strides[axis] != 0) continue;
    strides[axis] = axis == 0 ? std::numeric_limits<double>::infinity() : strides[axis - 1];
  }
  Axes order = build::all_axes(static_cast<int>(strides.size()));
  std::ranges::stable_sort(order, std::greater(), [&](int axis) { return strides[axis]; });
  return order;
}

}  // namespace

Axes order_of(const Graph& graph, const Shape& shape, const Extent& offset) {
  return order_by(mean_strides(graph, shape, offset));
}

Axes inherited_order(const Graph& graph, const Groups& groups, Value value) {
  const Shape shape = graph.shape(value);
  const int rank = graph.rank(value);
  BodyBuilder builder(graph, groups, no_group, rank);
  builder.compute(value, generic_index(shape));
  Kernel& kernel = builder.kernel();
  for (int axis = 0; axis < rank; ++axis)
    kernel.loops.push_back({axis, shape[axis], Role::Parallel});
  const std::vector<std::set<int>> dependences = kernel.dependences();

  Strides best(rank, 0);
  double most = 0;
  for (const Instruction& step : kernel.body) {
    const auto* load = step.as<instruction::Load>();
    if (load == nullptr) continue;
    Strides strides = mean_strides(graph, shape, load->access.offset);
    // An axis that steers an index from data is taken to walk the indexed axis.
    for (const int operand : step.operands) {
      const auto& bind = std::get<instruction::Bind>(kernel.body[operand].operation);
      for (const int axis : dependences[operand]) {
        if (strides[axis] != 0) continue;
        strides[axis] = mean_stride(graph, load->access.offset, bind.variable, bind.bound);
      }
    }
    double elements = 1;
    for (int axis = 0; axis < rank; ++axis) {
      if (strides[axis] != 0) elements *= static_cast<double>(graph.estimate(shape[axis]));
    }
    if (elements > most) {
      most = elements;
      best = std::move(strides);
    }
  }
  return order_by(best);
}

Extent dense_offset(const Shape& shape, const Axes& order) {
  Extent offset = 0;
  for (const int axis : order) offset = offset * shape[axis] + Extent::variable(axis, shape[axis]);
  return offset;
}

}  // namespace vitrify::fusion

#include "kernel/loops.h"

#include <algorithm>

namespace vitrify {
namespace {

bool is_free(const Kernel& kernel, const Loop& loop) {
  // A product's groups stay one loop.
  const Role summed = kernel.as<op::Target>() ? Role::Depth : Role::Reduced;
  return loop.role == Role::Parallel || (loop.role == summed && !kernel.reduced_range());
}

/// The length of an inner loop that would take a division off `loop`'s variable.
std::optional<Extent> find_split(const Kernel& kernel, const Loop& loop) {
  std::optional<Extent> found;
  const auto consider = [&](const Atom& atom) {
    if (found || atom.kind != Atom::Kind::FloorDiv || !atom.left.depends_on(loop.variable)) return;
    const std::optional<Extent> step = stride_along(atom.left, loop.variable);
    const std::optional<Extent> period = step ? divide_exactly(atom.right, *step) : std::nullopt;
    if (period && period->range().low > 0 && *period != 1 && *period != loop.extent &&
        divide_exactly(loop.extent, *period)) {
      found = period;
    }
  };
  kernel.for_each_index([&](const Extent& index) { index.for_each_atom(consider); });
  return found;
}

void split_loops(Kernel& kernel) {
  for (size_t i = 0; i < kernel.loops.size();) {
    const Loop loop = kernel.loops[i];
    const std::optional<Extent> period =
        is_free(kernel, loop) ? find_split(kernel, loop) : std::nullopt;
    if (!period) {
      ++i;
      continue;
    }
    const int variable = unused_variable(kernel);
    const Loop outer{variable, floor_div(loop.extent, *period), loop.role};
    const Loop inner{variable + 1, *period, loop.role};
    const Extent whole = outer.index() * *period + inner.index();
    kernel.for_each_index([&](Extent& index) { index = index.substitute(loop.variable, whole); });
    kernel.loops[i] = inner;
    kernel.loops.insert(kernel.loops.begin() + static_cast<ptrdiff_t>(i), outer);
    i = 0;
  }
}

bool walked_as_one(const Kernel& kernel, const Loop& outer, const Loop& inner) {
  bool result = true;
  kernel.for_each_index([&](const Extent& index) {
    const std::optional<Extent> far = stride_along(index, outer.variable);
    const std::optional<Extent> near = stride_along(index, inner.variable);
    result = result && far && near && *far == *near * inner.extent;
  });
  return result;
}

void merge_loops(Kernel& kernel) {
  std::vector<Loop>& loops = kernel.loops;
  for (size_t i = loops.size(); i-- > 1;) {
    const Loop outer = loops[i - 1];
    const Loop inner = loops[i];
    if (outer.role != inner.role || !is_free(kernel, outer)) continue;
    if (outer.extent == 1 || inner.extent == 1) {
      loops[i - 1] = outer.extent == 1 ? inner : outer;
    } else if (walked_as_one(kernel, outer, inner)) {
      loops[i - 1] = {unused_variable(kernel), outer.extent * inner.extent, outer.role};
      kernel.for_each_index([&](Extent& index) {
        index =
            index.substitute(outer.variable, 0).substitute(inner.variable, loops[i - 1].index());
      });
    } else {
      continue;
    }
    loops.erase(loops.begin() + static_cast<ptrdiff_t>(i));
  }
}

}  // namespace

void reshape_loops(Kernel& kernel) {
  split_loops(kernel);
  merge_loops(kernel);
}

}  // namespace vitrify

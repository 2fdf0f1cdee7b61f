#include "cpu/schedule/lines.h"

#include <algorithm>
#include <set>

#include "fusion/product.h"

namespace vitrify::cpu {
namespace {

/// The rows of a line of a plain matmul: some tiles, and little of the cache.
constexpr int64_t most_rows_in_line = 48;

/// A convolution divides a row's number by the pixels in a line, and by those in an image.
std::optional<Lines> lines_of_product(const Kernel& kernel) {
  const Loop& rows = kernel.loop(Role::Row);
  std::set<int64_t> divisors;
  kernel.for_each_index([&](const Extent& index) {
    index.for_each_atom([&](const Atom& atom) {
      if (atom.kind == Atom::Kind::FloorDiv && atom.left == rows.index() &&
          atom.right.is_constant())
        divisors.insert(atom.right.constant_term());
    });
  });
  if (divisors.size() > 1) {
    const int64_t pixels = *divisors.rbegin();
    return Lines{floor_div(rows.extent, pixels), pixels / *divisors.begin()};
  }
  const std::optional<int64_t> count = rows.extent.constant();
  if (!count) return std::nullopt;
  int64_t length = divisors.empty() ? most_rows_in_line : *divisors.begin();
  while (*count % length != 0) --length;
  return Lines{1, *count / length};
}

}  // namespace

std::optional<Lines> natural_lines(const Kernel& kernel) {
  if (kernel.as<op::Target>()) return lines_of_product(kernel);
  // Those of a window: images, lines, pixels and channels. The last two may have become one.
  const std::vector<Loop> loops = kernel.loops_with(Role::Parallel);
  if (loops.size() < 2) return std::nullopt;
  const std::optional<int64_t> lines =
      loops[loops.size() > 2 ? loops.size() - 3 : 0].extent.constant();
  if (!lines) return std::nullopt;
  return Lines{loops.size() > 3 ? loops.front().extent : 1, *lines};
}

bool peel(Kernel& kernel, int variable, const Extent& count) {
  if (count == 1) return true;
  const bool is_product = kernel.as<op::Target>() != nullptr;
  Loop& loop = kernel.loop(is_product ? Role::Row : Role::Parallel);
  const std::optional<Extent> rest = divide_exactly(loop.extent, count);
  if (!rest) return false;
  loop.extent = *rest;
  const Extent whole = Extent::variable(variable, count) * *rest + loop.index();
  kernel.for_each_index([&](Extent& index) { index = index.substitute(loop.variable, whole); });
  if (is_product) {
    const int height = fusion::attributes_of<PanelMatmul>(kernel.as<op::Target>())->tile_rows;
    kernel.loop(role::tiles).extent = ceil_div(*rest, height);
  } else if (*rest == 1 && kernel.loops_with(Role::Parallel).size() > 1) {
    kernel.loops.erase(kernel.loops.begin());
  }
  return true;
}

}  // namespace vitrify::cpu

#include "cpu/select/attention.h"

#include "passes/select.h"

namespace vitrify::cpu {
namespace {

/// With fewer panels of queries, copying keys and values costs more than it saves.
constexpr int64_t many_query_panels = 16;
/// A loop for each query is faster than a vector that they fill only this part of. If their number
/// is unknown there is no narrower panel, so a whole panel is what they must fill. Both hold with
/// AVX2 and with AVX-512.
constexpr int64_t least_part_of_vector = 2;
constexpr int64_t least_part_of_panel = 4;

}  // namespace

Value attend(Graph& graph, const Target& target, const op::Attention& attention, Values operands) {
  const Extent queries = graph.shape(operands[0]).end()[-2];
  const int64_t width = target.panel_width(graph.dtype(operands[0]));
  const int64_t few = queries.is_constant()
                          ? target.tile_lanes(graph.dtype(operands[0])) / least_part_of_vector
                          : width / least_part_of_panel;
  if (!attention.causal && queries.range().high <= few && graph.shape(operands[0]).back() != 0) {
    // Decoding: there are too few queries to fill the lanes, so vectors lie along the depth and the
    // columns instead. The scores are stored, but are far smaller than the keys.
    return passes::attend_row_by_row(graph, attention, operands);
  }
  // Every panel of queries reads all the keys and values. Where there are many panels, it pays to
  // copy each head's into one run of memory, which suits the caches and the prefetcher.
  if (graph.estimate(queries) >= many_query_panels * width) {
    for (const int i : {1, 2}) operands[i] = graph.add(op::Materialize{}, {operands[i]});
  }
  return graph.add(attention, operands);
}

}  // namespace vitrify::cpu

#pragma once

#include <vector>

#include "file/archive.h"

/// A size that depends on data must be known before the memory for what follows is laid out. So an
/// entry is cut into *segments*, each of which ends by measuring sizes that the next ones use.
namespace vitrify::deploy {

/// Tensors pass between segments in *slots*: the entry's inputs, its named outputs, then the rest.
struct Segment {
  /// It has all of the entry's symbols, and uses those that are known when it starts.
  Graph graph;
  std::vector<int> inputs;
  std::vector<int> outputs;  ///< One that overwrites an input has that input's slot.
  struct Measure {
    int symbol;
    int slot;
  };
  std::vector<Measure> measures;
};

/// Throws if a size depends on itself, or an input's on data.
std::vector<Segment> cut_into_segments(const file::Entry& entry);

bool depends_on_any(const Extent& extent, std::span<const int> symbols);

}  // namespace vitrify::deploy

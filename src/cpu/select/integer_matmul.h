#pragma once

#include "cpu/isa.h"
#include "graph/encoded.h"

/// Products of two sides that are both integer codes. Each processor's dot product takes its own
/// type of left side, and adds terms of its own. These are subtracted here, so all give the same
/// sums.
namespace vitrify::cpu {

/// A left side in the type that the processor's dot product takes.
struct DotOperand {
  Value value;
  int64_t zero;  ///< The element that stands for 0.
};

/// Whether the processor has a dot product for codes like these, whose sums over `depth` fit int32.
bool suits_integer_dot(const Graph& graph, const Target& target, const Encoded& left,
                       const Encoded& right, const Extent& depth);

/// `codes` as the left side of a product whose right side has the format `right`.
DotOperand for_integer_dot(Graph& graph, const Target& target, Value codes, int64_t zero,
                           Format right);

/// The int32 sums of `left`, less its zero, times the codes `right`. The rows of `left` lie in
/// memory, and are filled up to whole steps.
Value sum_codes(Graph& graph, const Target& target, const DotOperand& left, Format format,
                Value right);

/// `left` times `right`, if both are integer codes or widened bytes that suit a dot product.
std::optional<Value> multiply_integers(Graph& graph, const Target& target, Value left, Value right);

/// What the code 0 stands for in each run of `group` rows of a right side.
Value offsets_from_code_zero(Graph& graph, const Encoded& right, int64_t group);

}  // namespace vitrify::cpu

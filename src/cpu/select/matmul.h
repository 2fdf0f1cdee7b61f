#pragma once

#include "cpu/isa.h"
#include "graph/analysis.h"

namespace vitrify::cpu {

/// `left` times `right`, as a `PanelMatmul` and the arithmetic around it. The panels hold the right
/// side as it is stored: narrow, encoded or sparse.
Value multiply(Graph& graph, const Target& target, Value left, Value right);

/// Whether a matmul is a thin correction that is added to something, as a LoRA's is. Term by term,
/// it is fused into the kernel of that, and its large result is never stored.
bool is_thin_addend(const Graph& graph, const PerValue<Uses>& uses, Value value);
Value multiply_term_by_term(Graph& graph, Value left, Value right);

/// The bfloat16 values that `value` widens, if it does so and the processor can multiply them.
std::optional<Value> for_bfloat16_dot(Graph& graph, const Target& target, Value value);
/// The float32 product of two bfloat16 matrices. The left's rows lie in memory, in pairs.
Value multiply_bfloat16(Graph& graph, const Target& target, Value left, Value right);

}  // namespace vitrify::cpu

#pragma once

#include "cpu/packing.h"
#include "graph/analysis.h"

namespace vitrify::cpu {

/// `left` times `right`, as a `PanelMatmul` and the arithmetic around it. The panels hold the right
/// side as it is stored: narrow, encoded or sparse.
Value multiply(Graph& graph, const Target& target, Value left, Value right);

/// Whether each right side of a batch is looked up among some weights, as an expert's is. All of
/// those are then packed ahead of the calls, which read only the chosen ones.
bool chooses_weights(const Graph& graph, const PerValue<bool>& frozen, Value value);
Value multiply_by_chosen(Graph& graph, const Target& target, Value left, Value right);

/// Whether a matmul is a thin correction that is added to something, as a LoRA's is. Term by term,
/// it is fused into the kernel of that, and its large result is never stored.
bool is_thin_addend(const Graph& graph, const PerValue<Uses>& uses, Value value);
Value multiply_term_by_term(Graph& graph, Value left, Value right);

/// Whether a matmul has one row, and a right side of floats that each call would have to pack. It
/// is then faster as a reduction, which reads that side where it lies.
bool is_used_once(const Graph& graph, const PerValue<bool>& frozen, Value value);
Value multiply_in_place(Graph& graph, Value left, Value right);

/// If the processor multiplies at most so many rows of bfloat16 faster than float32.
std::optional<Packing> bfloat16_packing(const Target& target, int64_t rows);
/// The bfloat16 values that `value` widens, if it does so.
std::optional<Value> as_bfloat16(Graph& graph, Value value);
/// The float32 product of two bfloat16 matrices. The left's rows lie in memory, in whole steps.
Value multiply_bfloat16(Graph& graph, const Target& target, const Packing& packing, Value left,
                        Value right);

}  // namespace vitrify::cpu

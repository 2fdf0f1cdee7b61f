#pragma once

#include "cpu/isa.h"
#include "cpu/packing.h"
#include "cpu/select/operations.h"

namespace vitrify::cpu {

/// Packs [batch..., K, N] as [batch..., panels, K, width], so that a register tile reads it as one
/// stream. A broadcast batch axis is packed once, and a widening cast is left to the tile.
Value pack_panels(Graph& graph, Value matrix, int64_t width);

/// The panels of `matrix` as `packing` describes them, then any panels of positions. The depth is
/// filled up with zeros to a multiple of `multiple`, which must be one of a step. A sparse matrix
/// is a `Spread`.
Values pack_right_side(Graph& graph, const Packing& packing, Value matrix, int64_t multiple,
                       int64_t width);

/// The length of the groups in which a product takes a depth whose scales change every `group`
/// elements, or never if that is 0. It is a multiple of `step`, as `group` must be.
int64_t group_to_use(int64_t group, int64_t depth, int64_t step);

/// The most rows that a left side can have.
int64_t most_rows(const Graph& graph, Value left);

/// A left side whose rows lie in memory, filled up with `fill` to a multiple of `multiple`.
Value fill_left_side(Graph& graph, Value matrix, int64_t multiple, int64_t fill = 0);

/// For so many rows in all. If the cores would outnumber its tiles, they are narrower than usual.
PanelMatmul plan_matmul(const Target& target, const Packing& packing, const Extent& rows,
                        const Extent& columns);
int64_t panel_width(const Target& target, const PanelMatmul& matmul, DType sums);
/// Those of all the matrices of a batch.
Extent all_rows(const Graph& graph, Value left);

}  // namespace vitrify::cpu

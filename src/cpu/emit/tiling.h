#pragma once

#include "cpu/emit/microkernel.h"

/// What surrounds a microkernel: which rows and columns a tile has, and its epilogue.
namespace vitrify::cpu {

/// The addresses of `height` rows of `matrix` from `first` on, less the terms in `step`. Rows past
/// `last`, if it is given, repeat it, so a short tile reads nothing that is not there.
std::vector<codegen::Pointer> row_addresses(const BodyEmitter& emitter, const Access& matrix,
                                            const Extent& step, const ScheduledLoop& rows,
                                            const codegen::Value& first, const codegen::Value& last,
                                            int height);

/// The part of `rows` in the kernel's tile number `tile`. The last tiles have one more than the
/// rest.
Interval deal_rows(BodyEmitter& emitter, const ScheduledLoop& rows, const codegen::Value& tile);

/// Runs `body` with the kernel's shape of tile for `panel`, at the lowest of its heights that holds
/// `rows`.
void at_shape(const BodyEmitter& emitter, const codegen::Value& panel, const Interval& rows,
              const std::function<void(BodyEmitter&, const TileShape&)>& body);

/// The elements in a row of the sums of `panel`'s tiles.
codegen::Value sums_width(const BodyEmitter& emitter, const codegen::Value& panel, DType dtype);

/// Runs the kernel's body on one row of sums, with an emitter that says which row that is.
using FinishRow = std::function<void(BodyEmitter, const codegen::Pointer& sums)>;

/// The epilogue of one panel's columns. `for_each_row` loops over the rows, and finishes each.
void finish_panel(BodyEmitter emitter, const codegen::Value& panel, DType dtype,
                  const std::function<void(BodyEmitter&, const FinishRow&)>& for_each_row);

/// Asks for the cache lines of a run of elements, to write them if the kernel may.
void prefetch_lines(const codegen::Pointer& start, int64_t elements);

/// Asks for the lines that the epilogue of one panel will read and write in the row that `emitter`
/// and `shift` name, so that they arrive while the products run.
void prefetch_epilogue(const BodyEmitter& emitter, const codegen::Value& panel, DType dtype,
                       const Shift& shift = {});

}  // namespace vitrify::cpu

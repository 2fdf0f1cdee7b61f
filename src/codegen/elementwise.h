#pragma once

#include "codegen/builder.h"
#include "graph/elementwise.h"

namespace vitrify::codegen {

/// Emits one elementwise operation with the meaning that graph/elementwise.h gives it. `dtype` is
/// the result's. `active`, if given, counts the leading lanes that hold data: only they may raise.
Value emit_elementwise(ElementOp function, DType dtype, const Values& operands,
                       const Value& active = {});

/// An int64 that sorts as `key` does. NaN is the greatest, and the two zeros are equal.
Value as_ordered_integer(const Value& key);

}  // namespace vitrify::codegen

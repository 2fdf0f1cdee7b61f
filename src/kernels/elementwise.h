#pragma once

#include "graph/elementwise.h"
#include "jit/builder.h"

namespace vitrify::kernels {

/// Emits one elementwise operation with the meaning that graph/elementwise.h gives it. `dtype` is
/// the result's. `active`, if given, counts the leading lanes that hold data: only they may raise.
jit::Value emit_elementwise(ElementOp function, DType dtype, const jit::Values& operands,
                            const jit::Value& active = {});

}  // namespace vitrify::kernels

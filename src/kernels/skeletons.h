#pragma once

#include "kernels/scope.h"

/// Each emits one task of its kind of kernel, and returns the bytes of scratch memory that it uses.
namespace vitrify::kernels {

Extent emit_loops(Scope& scope);
Extent emit_sort(Scope& scope);
Extent emit_product(Scope& scope);
Extent emit_attention(Scope& scope);
Extent emit_winograd_input(Scope& scope);
Extent emit_winograd(Scope& scope);

}  // namespace vitrify::kernels

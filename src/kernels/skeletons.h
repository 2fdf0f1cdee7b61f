#pragma once

#include "kernels/iterate.h"

/// Each emits one task of its kind of kernel, and returns the bytes of scratch memory that it uses.
namespace vitrify::kernels {

/// Given `outermost`, it covers that part of its first loop.
Extent emit_loops(Scope& scope, const std::optional<Interval>& outermost = {});
Extent emit_sort(Scope& scope);
Extent emit_product(Scope& scope);
Extent emit_attention(Scope& scope);
Extent emit_winograd_input(Scope& scope);
Extent emit_winograd(Scope& scope);

/// What follows in each task, if the kernel has riders.
Extent emit_riders(Scope& scope);

}  // namespace vitrify::kernels

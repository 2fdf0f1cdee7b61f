#pragma once

#include "cpu/emit/iterate.h"

/// Each emits one task of its kind of kernel, and returns the bytes of scratch memory that it uses.
namespace vitrify::cpu {

/// Given `outermost`, it covers that part of its first loop.
Extent emit_loops(BodyEmitter& emitter, const std::optional<Interval>& outermost = {});
Extent emit_sort(BodyEmitter& emitter);
Extent emit_product(BodyEmitter& emitter);
Extent emit_attention(BodyEmitter& emitter);
Extent emit_winograd_input(BodyEmitter& emitter);
Extent emit_winograd(BodyEmitter& emitter);
Extent emit_stages(BodyEmitter& emitter);
/// By whichever of those the kernel has.
Extent emit_template(BodyEmitter& emitter);

/// What follows in each task, if the kernel has consumers.
Extent emit_consumers(BodyEmitter& emitter);

}  // namespace vitrify::cpu

#pragma once

#include <vector>

#include "codegen/body_emitter.h"
#include "cuda/emit/builder.h"
#include "cuda/schedule/kernel.h"

namespace vitrify::cuda {

using BodyEmitter = codegen::BodyEmitterFor<Builder, ScheduledKernel>;

// Each emits one thread of its kind of kernel.

void emit_loops(const BodyEmitter& emitter);
void emit_product(const BodyEmitter& emitter);
void emit_attention(const BodyEmitter& emitter);
// These two wait for earlier kernels by themselves.
void emit_bulk_product(const BodyEmitter& emitter);
void emit_bulk_attention(const BodyEmitter& emitter);
/// Gives the bytes of scratch memory that the whole grid uses.
Extent emit_sort(const BodyEmitter& emitter);

/// A copy in which the loops with `role` are at trip number `trip` of them all, in row-major order.
BodyEmitter at_trip(BodyEmitter emitter, Role role, codegen::Value trip);

/// Makes the loads behind `roots` for a whole vector of the kernel's, as wide as each can be.
void load_vectors(BodyEmitter& emitter, const std::vector<int>& roots);

/// Makes those of the kernel's loads that need no other instruction, and that `is_wanted`.
void load_ahead(BodyEmitter& emitter, const std::function<bool(int position)>& is_wanted = nullptr);

/// Computes `stores` for a whole vector, and makes them as wide as each can be.
void store_vectors(BodyEmitter& emitter, const std::vector<Store>& stores);

}  // namespace vitrify::cuda

#include "kernels/generate.h"

#include "kernels/skeletons.h"

namespace vitrify::kernels {

Generated generate(const plan::Kernel& kernel, const Target& target) {
  jit::Builder builder(target);
  Scope scope(builder, kernel);
  Extent scratch_bytes;
  switch (kernel.skeleton) {
    case plan::Skeleton::Loops: scratch_bytes = emit_loops(scope); break;
    case plan::Skeleton::Sort: scratch_bytes = emit_sort(scope); break;
    case plan::Skeleton::Tile: scratch_bytes = emit_product(scope); break;
    case plan::Skeleton::Attention: scratch_bytes = emit_attention(scope); break;
    case plan::Skeleton::WinogradInput: scratch_bytes = emit_winograd_input(scope); break;
    case plan::Skeleton::Winograd: scratch_bytes = emit_winograd(scope); break;
  }
  scratch_bytes = max(scratch_bytes, emit_riders(scope));
  return {builder.finish(), scratch_bytes};
}

}  // namespace vitrify::kernels

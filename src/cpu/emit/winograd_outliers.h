#pragma once

#include "cpu/emit/body_emitter.h"
#include "cpu/select/winograd.h"

/// Winograd's transforms mix all the pixels of a patch, so each result is rounded as coarsely as
/// the largest, and one that is not finite takes the others with it. Such a patch is done again.
namespace vitrify::cpu {

/// One patch's results for one panel of filters.
struct PatchResult {
  codegen::Pointer pixels;  ///< [patch, patch, the width of a panel].
  /// The part that lies within the image.
  codegen::Value height;
  codegen::Value width;
};

/// Whether some pixel is not finite, or so much smaller than the others that it has lost digits.
codegen::Value is_spoilt(const WinogradForm& form, const PatchResult& result);

/// Computes the first `columns` of `pixels` tap by tap. The emitter is at a panel, and at the first
/// pixel of the patch's input.
void convolve_directly(const BodyEmitter& emitter, const codegen::Value& columns,
                       const codegen::Pointer& pixels);

}  // namespace vitrify::cpu

#pragma once

#include "cuda/emit/builder.h"

namespace vitrify::cuda {

/// A function of the C library on float64, in line, as a card has no such library. Special values
/// give C's results, and the others are within a few units in the last place: tens for `pow` and
/// `erfc`.
codegen::Value emit_libm(std::string_view function, const codegen::Values& arguments);

}  // namespace vitrify::cuda

#pragma once

#include "aten/tensor.h"

namespace vitrify::aten {

/// The sum of each element along an axis and all those before it.
Tensor running_sum(const Tensor& x, int axis = 0);

}  // namespace vitrify::aten

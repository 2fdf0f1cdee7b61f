#pragma once

#include "aten/tensor.h"

namespace vitrify::aten {

/// The sum of each element of a vector and all those before it.
Tensor running_sum(const Tensor& x);

}  // namespace vitrify::aten

// What a warp's request would cost a card.
#pragma once

#include "machine.h"

namespace ptx {

void count_global(Block& block, const uint64_t* addresses, unsigned size, Mask mask);
void count_shared(Block& block, const uint64_t* addresses, unsigned size, Mask mask);

}  // namespace ptx

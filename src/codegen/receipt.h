#pragma once

#include <vector>

#include "base/hash.h"

namespace vitrify::codegen {

/// What generating a kernel found out. With it, a later process loads the kernel from the cache on
/// disk, and builds no IR.
struct Receipt {
  Digest code;                 ///< The `fingerprint` of its module.
  std::vector<int64_t> facts;  ///< Whatever else its target needs.
};

}  // namespace vitrify::codegen

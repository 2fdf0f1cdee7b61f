#pragma once

#include <map>

#include "codegen/receipt.h"

namespace vitrify {

/// Those of one program's kernels, each under a digest of its place among them and its text.
using Receipts = std::map<Digest, codegen::Receipt>;

/// What the cache on disk holds for a program, which may be nothing.
Receipts find_receipts(const Digest& program);
void keep_receipts(const Digest& program, const Receipts& receipts);

}  // namespace vitrify

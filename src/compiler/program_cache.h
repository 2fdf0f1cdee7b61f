#pragma once

#include "compiler/compile.h"

namespace vitrify {

/// As `compile`, but a program that this build has made before comes whole from the cache on disk,
/// with nothing rewritten or planned. It then has no description.
Compiled recall_or_compile(const Graph& graph, const cpu::Target& target,
                           const CompileOptions& options);

}  // namespace vitrify

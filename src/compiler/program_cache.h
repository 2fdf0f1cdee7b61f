#pragma once

#include "compiler/compile.h"

namespace vitrify {

/// A hash of the core's source, so the extension, the library and the command share their programs.
extern const std::string_view source_digest;

/// As `compile`, but a program that this source has made before comes whole from the cache on disk,
/// with nothing rewritten or planned. It then has no description.
Compiled recall_or_compile(const Graph& graph, const cpu::Target& target,
                           const CompileOptions& options);

}  // namespace vitrify

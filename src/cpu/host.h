#pragma once

#include <filesystem>

#include "cpu/isa.h"

/// What this processor and its operating system say of themselves.
namespace vitrify::cpu::host {

#if defined(__x86_64__)
inline constexpr Architecture architecture = Architecture::X86;
#elif defined(__aarch64__)
inline constexpr Architecture architecture = Architecture::Arm;
#else
#error "Vitrify generates code for x86-64 and AArch64"
#endif

/// By LLVM's name for it. Asking for "amx-tile" also gets the process Linux's leave to use it.
bool has_feature(std::string_view name);

Vendor vendor();

/// The size of a core's cache of data, at `level` 1 or 2.
std::optional<int64_t> cache_bytes(int level);
/// The same, as Linux lists it in a processor's folder `cache`.
std::optional<int64_t> listed_cache_bytes(const std::filesystem::path& folder, int level);

}  // namespace vitrify::cpu::host

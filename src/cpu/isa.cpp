#include "cpu/isa.h"

#include <sys/auxv.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/error.h"
#include "base/text.h"

namespace vitrify::cpu {
namespace {

// A tile takes rows * vectors accumulators, one register for each vector of weights and one for a
// broadcast; without FMA, one more for the product. It needs at least 8 accumulators to cover the
// latency of two FMA units.
constexpr std::array<Isa, 8> isas{{
    {"sse4", Architecture::X86, "x86-64-v2", "", 16, 16, false, 5, 2, DType::I16},
    {"avx2", Architecture::X86, "x86-64-v3", "+prfchw", 32, 16, true, 6, 2, DType::I16},
    {"avx2_vnni", Architecture::X86, "x86-64-v3", "+prfchw,+avxvnni", 32, 16, true, 6, 2,
     DType::U8},
    {"avx512", Architecture::X86, "x86-64-v4", "+prfchw", 64, 32, true, 6, 4, DType::I16},
    {"avx512_vnni", Architecture::X86, "x86-64-v4", "+prfchw,+avx512vnni", 64, 32, true, 6, 4,
     DType::U8},
    {"avx512_bf16", Architecture::X86, "x86-64-v4", "+prfchw,+avx512vnni,+avx512bf16", 64, 32, true,
     6, 4, DType::U8, true},
    {"neon", Architecture::Arm, "generic", "+neon", 16, 32, true, 6, 4},
    {"neon_dot", Architecture::Arm, "generic", "+neon,+dotprod", 16, 32, true, 6, 4, DType::I8},
}};

#if defined(__x86_64__)
constexpr Architecture host_architecture = Architecture::X86;
#elif defined(__aarch64__)
constexpr Architecture host_architecture = Architecture::Arm;
#else
#error "Vitrify generates code for x86-64 and AArch64"
#endif

/// The rows up to the one that `VITRIFY_ISA` names.
std::span<const Isa> allowed_isas() {
  const char* ceiling = std::getenv("VITRIFY_ISA");  // NOLINT(concurrency-mt-unsafe)
  if (ceiling == nullptr || *ceiling == '\0') return isas;
  const auto* row = std::ranges::find(isas, std::string_view(ceiling), &Isa::name);
  require(row != isas.end(), "VITRIFY_ISA is '{}', which is not one of {}", ceiling,
          join(isas, ", ", [](const Isa& isa) { return isa.name; }));
  require(row->architecture == host_architecture,
          "VITRIFY_ISA is '{}', which belongs to another architecture than this processor's",
          ceiling);
  return {isas.begin(), row + 1};
}

}  // namespace

std::span<const Isa> known_isas() { return isas; }

bool host_supports(const Isa& isa) {
  if (isa.architecture != host_architecture) return false;
#if defined(__x86_64__)
  const bool needs_dots = !isa.emulates_dots;
  if (needs_dots && isa.has_bfloat16_dot && !__builtin_cpu_supports("avx512bf16")) return false;
  const bool needs_vnni = needs_dots && isa.integer_dot == DType::U8;
  if (isa.name.starts_with("avx512")) {
    return (!needs_vnni || __builtin_cpu_supports("avx512vnni")) &&
           __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512cd") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
  }
  if (isa.name.starts_with("avx2")) {
    return (!needs_vnni || __builtin_cpu_supports("avxvnni")) && __builtin_cpu_supports("avx2") &&
           __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  }
  return __builtin_cpu_supports("sse4.2");
#else
  return !isa.integer_dot || isa.emulates_dots || (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
}

Target host_target() {
  const Isa* best = nullptr;
  for (const Isa& isa : allowed_isas()) {
    if (host_supports(isa)) best = &isa;
  }
  if (best == nullptr) fail(ErrorKind::Unsupported, "Vitrify needs a processor with SSE4.2");
  Target target{*best};
#ifdef _SC_LEVEL1_DCACHE_SIZE
  if (const int64_t size = sysconf(_SC_LEVEL1_DCACHE_SIZE); size > 0) target.l1_bytes = size;
  if (const int64_t size = sysconf(_SC_LEVEL2_CACHE_SIZE); size > 0) target.l2_bytes = size;
#endif
  return target;
}

}  // namespace vitrify::cpu

#include "cpu/isa.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <ranges>

#include "base/error.h"
#include "base/text.h"
#include "cpu/device/parallel.h"
#include "cpu/host.h"

namespace vitrify::cpu {
namespace {

using enum Architecture;
using enum DType;
using enum Unit;

// The speeds of the first three were measured. The others are a guess from their makers' peaks.
constexpr MatrixInstruction pmaddwd{"pmaddwd", I16, Lanes, 1.4};
constexpr MatrixInstruction vpdpbusd{"vpdpbusd", U8, Lanes, 3};
constexpr MatrixInstruction vdpbf16ps{"vdpbf16ps", BF16, Lanes, 2};
constexpr MatrixInstruction tdpbusd{"tdpbusd", U8, Tiles, 10};
constexpr MatrixInstruction tdpbf16ps{"tdpbf16ps", BF16, Tiles, 5};
constexpr MatrixInstruction sdot{"sdot", I8, Lanes, 3};
constexpr MatrixInstruction smmla{"smmla", I8, Blocks, 5};
constexpr MatrixInstruction bfmmla{"bfmmla", BF16, Blocks, 2.5};

/// Where one maker's processors run an instruction at another speed.
struct Cost {
  Vendor vendor;
  std::string_view instruction;
  double speed;
};
constexpr std::array<Cost, 1> costs{{{Vendor::Intel, vdpbf16ps.name, 0.5}}};

constexpr std::array plain_x86{pmaddwd};
constexpr std::array vnni{vpdpbusd};
constexpr std::array vnni_bf16{vpdpbusd, vdpbf16ps};
constexpr std::array amx{vpdpbusd, vdpbf16ps, tdpbusd, tdpbf16ps};
constexpr std::array dotprod{sdot};
constexpr std::array i8mm{sdot, smmla, bfmmla};

// A tile takes rows * vectors accumulators, one register for each vector of weights and one for a
// broadcast; without FMA, one more for the product. It needs at least 8 accumulators to cover the
// latency of two FMA units.
constexpr auto isas = std::to_array<Isa>({
    {"sse4", X86, "x86-64-v2", "", "sse4.2", 16, 16, false, 5, 2, plain_x86},
    {"avx2", X86, "x86-64-v3", "+prfchw", "avx2 fma bmi2", 32, 16, true, 6, 2, plain_x86},
    {"avx2_vnni", X86, "x86-64-v3", "+prfchw,+avxvnni", "avx2 fma bmi2 avxvnni", 32, 16, true, 6, 2,
     vnni},
    {"avx512", X86, "x86-64-v4", "+prfchw", "avx512bw avx512cd avx512dq avx512vl", 64, 32, true, 6,
     4, plain_x86},
    {"avx512_vnni", X86, "x86-64-v4", "+prfchw,+avx512vnni",
     "avx512bw avx512cd avx512dq avx512vl avx512vnni", 64, 32, true, 6, 4, vnni},
    {"avx512_bf16", X86, "x86-64-v4", "+prfchw,+avx512vnni,+avx512bf16",
     "avx512bw avx512cd avx512dq avx512vl avx512vnni avx512bf16", 64, 32, true, 6, 4, vnni_bf16},
    {"avx512_amx", X86, "x86-64-v4", "+prfchw,+avx512vnni,+avx512bf16,+amx-int8,+amx-bf16",
     "avx512bw avx512cd avx512dq avx512vl avx512vnni avx512bf16 amx-int8 amx-bf16 amx-tile", 64, 32,
     true, 6, 4, amx},
    {"neon", Arm, "generic", "+neon", "", 16, 32, true, 6, 4},
    {"neon_dot", Arm, "generic", "+neon,+dotprod", "dotprod", 16, 32, true, 6, 4, dotprod},
    {"neon_i8mm", Arm, "generic", "+neon,+dotprod,+i8mm,+bf16", "dotprod i8mm bf16", 16, 32, true,
     6, 4, i8mm},
});

/// The rows up to the one that `VITRIFY_ISA` names.
std::span<const Isa> allowed_isas() {
  const char* ceiling = std::getenv("VITRIFY_ISA");  // NOLINT(concurrency-mt-unsafe)
  if (ceiling == nullptr || *ceiling == '\0') return isas;
  const auto* row = std::ranges::find(isas, std::string_view(ceiling), &Isa::name);
  require(row != isas.end(), "VITRIFY_ISA is '{}', which is not one of {}", ceiling,
          join(isas, ", ", [](const Isa& isa) { return isa.name; }));
  require(row->architecture == host::architecture,
          "VITRIFY_ISA is '{}', which belongs to another architecture than this processor's",
          ceiling);
  return {isas.begin(), row + 1};
}

int cores_to_plan_for() {
  const char* setting = std::getenv("VITRIFY_CORES");  // NOLINT(concurrency-mt-unsafe)
  if (setting == nullptr || *setting == '\0') return available_threads();
  const std::string_view text = setting;
  uint16_t cores = 0;
  require(std::from_chars(text.begin(), text.end(), cores).ptr == text.end() && cores > 0,
          "VITRIFY_CORES is '{}', which is not a number of cores", text);
  return cores;
}

}  // namespace

std::optional<DType> Isa::integer_dot() const {
  const auto found = std::ranges::find_if(instructions, is_integer, &MatrixInstruction::left);
  return found == instructions.end() ? std::nullopt : std::optional(found->left);
}

std::optional<MatrixInstruction> Target::fastest(DType element, int64_t rows) const {
  std::optional<MatrixInstruction> best;
  for (MatrixInstruction each : isa.instructions) {
    if (is_float(each.left) != is_float(element)) continue;
    for (const Cost& cost : costs) {
      if (cost.vendor == vendor && cost.instruction == each.name) each.speed = cost.speed;
    }
    const int64_t height = each.unit == Tiles ? amx_rows : each.unit == Blocks ? 2 : 1;
    each.speed *= static_cast<double>(std::min(rows, height)) / static_cast<double>(height);
    if (best ? each.speed > best->speed : each.speed > 1 || !is_float(element)) best = each;
  }
  return best;
}

std::span<const Isa> known_isas() { return isas; }

bool host_supports(const Isa& isa) {
  return isa.architecture == host::architecture &&
         std::ranges::all_of(std::views::split(isa.needs, ' '), [](const auto& feature) {
           return host::has_feature({feature.begin(), feature.end()});
         });
}

Target host_target() {
  const Isa* best = nullptr;
  for (const Isa& isa : allowed_isas()) {
    if (host_supports(isa)) best = &isa;
  }
  if (best == nullptr) fail(ErrorKind::Unsupported, "Vitrify needs a processor with SSE4.2");
  Target target{.isa = *best, .vendor = host::vendor(), .cores = cores_to_plan_for()};
  target.l1_bytes = host::cache_bytes(1).value_or(target.l1_bytes);
  target.l2_bytes = host::cache_bytes(2).value_or(target.l2_bytes);
  return target;
}

}  // namespace vitrify::cpu

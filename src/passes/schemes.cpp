#include "passes/schemes.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace vitrify::passes {
namespace {

using enum Format;
using enum Scheme::Scales;

constexpr auto table = std::to_array<Scheme>({
    // name, the weights' format and group, the activations' scales and format
    {"int8wo", Int8},
    {"fp8wo", Fp8},
    {"fp6", Fp6},
    {"int4wo", Int4, 128},
    {"int4wo-64", Int4, 64},
    {"int4wo-32", Int4, 32},
    {"int8dq", Int8, 0, EachCall, Int8},
    {"int4dq", Int4, 128, EachCall, Int8},
    {"int4dq-64", Int4, 64, EachCall, Int8},
    {"int4dq-32", Int4, 32, EachCall, Int8},
    {"fp8dq", Fp8, 0, EachCall, Fp8},
    {"int8sq", Int8, 0, Calibration, Int8},
    {"fp8sq", Fp8, 0, Calibration, Fp8},
});

}  // namespace

std::span<const Scheme> schemes() { return table; }

const Scheme& scheme_named(std::string_view name) {
  const auto* found = std::ranges::find(table, name, &Scheme::name);
  require(found != table.end(), "there is no scheme '{}'", name);
  return *found;
}

}  // namespace vitrify::passes

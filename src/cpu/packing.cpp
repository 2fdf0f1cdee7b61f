#include "cpu/packing.h"

#include <fmt/core.h>

#include <numeric>
#include <vector>

#include "base/text.h"

namespace vitrify::cpu {

int BitStream::period() const { return std::lcm(bits, lane_bits()) / bits * ways; }

int Packing::tile_rows(const Isa& isa) const {
  // The dot product of int16 holds two slices of each side, and sums of them, in registers. Blocks
  // hold two slices too.
  if (is_crossed() || unit == Unit::Blocks) return 4;
  return unit == Unit::Tiles ? amx_rows : isa.tile_rows;
}

DType Packing::sum_dtype(DType left) const {
  if (!dot) return left;
  return is_float(*dot) ? DType::F32 : DType::I32;
}

std::optional<BitStream> Packing::stream() const {
  if (sparse) return std::nullopt;
  if (dot) {
    return BitStream{DType::I32, format ? info(*format).bits : 8 * size_in_bytes(*dot),
                     slice_depth()};
  }
  if (!format) return std::nullopt;
  // A small float is widened from 16 bits, and an integer from 32.
  return BitStream{info(*format).is_integer() ? DType::I32 : DType::I16, info(*format).bits};
}

int Packing::step_depth() const {
  if (sparse) return 2 * positions.period();
  // The same for every integer dot product, so that all processors accept the same groups.
  if (dot && is_integer(*dot)) return 4 * crossing;
  if (unit != Unit::Lanes) return 4 * slice_depth();
  const std::optional<BitStream> words = stream();
  return words ? words->period() : 1;
}

int Packing::slices_in_int16() const {
  return static_cast<int>(INT16_MAX / (2 * -INT8_MIN * info(format.value()).highest));
}

int Packing::step_rows() const {
  if (sparse) return positions.period();
  const std::optional<BitStream> words = stream();
  return words ? words->words_for(step_depth()) : 1;
}

Packing packing_for_dot(const Target& target, DType dot, int64_t rows) {
  return {.dot = dot, .unit = target.fastest(dot, rows).value().unit};
}

std::string to_string(const Packing& packing) {
  std::vector<std::string> parts;
  if (packing.format) parts.push_back(fmt::format("{} codes", info(*packing.format).name));
  if (packing.group > 0) parts.push_back(fmt::format("groups of {}", packing.group));
  if (packing.sparse) parts.emplace_back("2:4");
  if (packing.dot) parts.push_back(fmt::format("{} dot", name(*packing.dot)));
  if (packing.unit == Unit::Blocks) parts.emplace_back("in blocks");
  if (packing.unit == Unit::Tiles) parts.emplace_back("on AMX");
  return join(parts, ", ", std::identity());
}

}  // namespace vitrify::cpu

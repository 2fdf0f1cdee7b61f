#include "cuda/arch.h"

#include <fmt/core.h>

#include <array>

namespace vitrify::cuda {
namespace {

using enum Element;
using enum MatrixInstruction::Kind;

constexpr int any = INT32_MAX;

constexpr auto instructions = std::to_array<MatrixInstruction>({
    // kind, element, speed, least and most capability, least driver
    {Warp, F16},
    {Warp, BF16},
    {Warp, TF32},
    {Warp, S8},
    {Warp, U8},
    // Hopper would convert these to float16.
    {Warp, E4M3, 1, 89, 89, 12040},
    {Warp, E4M3, 1, 100, any, 12040},
    {Sparse, F16, 2, 80, any, 12050},
    {Sparse, BF16, 2, 80, any, 12050},
    {Sparse, S8, 2, 80, any, 12050},
    // TF32 is left out, as this instruction would truncate it.
    {WarpGroup, F16, 2, 90, 90},
    {WarpGroup, BF16, 2, 90, 90},
    {WarpGroup, S8, 2, 90, 90},
    {WarpGroup, U8, 2, 90, 90, 12040},
    {WarpGroup, E4M3, 2, 90, 90},
});

}  // namespace

std::string_view name(Element element) {
  constexpr std::array<std::string_view, 6> names{"f16", "bf16", "tf32", "s8", "u8", "e4m3"};
  return names.at(static_cast<size_t>(element));
}

std::optional<Element> element_of(DType dtype, bool allow_tf32) {
  if (is_half(dtype)) return dtype == DType::F16 ? F16 : BF16;
  return dtype == DType::F32 && allow_tf32 ? std::optional(TF32) : std::nullopt;
}

std::string_view MatrixInstruction::mnemonic() const {
  return kind == Warp ? "mma" : kind == Sparse ? "mma.sp" : "wgmma";
}

const MatrixInstruction* find_instruction(const Target& target, MatrixInstruction::Kind kind,
                                          Element element) {
  for (const MatrixInstruction& row : instructions) {
    if (row.kind == kind && row.element == element && target.capability >= row.least_capability &&
        target.capability <= row.most_capability && target.driver >= row.least_driver) {
      return &row;
    }
  }
  return nullptr;
}

std::string directives_for(const MatrixInstruction* instruction, bool starts_early) {
  const MatrixInstruction& row = instruction != nullptr ? *instruction : instructions[0];
  // Code for sm_90a runs on no later card.
  const std::string_view card = row.kind == WarpGroup ? "90a"
                                : starts_early        ? "90"
                                : row.element == E4M3 ? "89"
                                                      : "80";
  // PTX 8.x came with CUDA 12.x.
  const int minor = row.least_driver % 1000 / 10;
  return fmt::format(".version {}.{}\n.target sm_{}\n", card == "80" && minor == 0 ? 7 : 8, minor,
                     card);
}

}  // namespace vitrify::cuda

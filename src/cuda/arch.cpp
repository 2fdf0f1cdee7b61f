#include "cuda/arch.h"

#include <array>

namespace vitrify::cuda {
namespace {

using enum Element;
using enum MatrixInstruction::Kind;

constexpr int any = INT32_MAX;
/// Code for it runs on no later card.
constexpr std::string_view hopper = ".version 8.0\n.target sm_90a\n";
constexpr std::string_view ordered_sparsity = ".version 8.5\n.target sm_80\n";
constexpr std::string_view ada = ".version 8.4\n.target sm_89\n";

constexpr auto instructions = std::to_array<MatrixInstruction>({
    // kind, element, speed, least and most capability, least driver, directives
    {Warp, F16},
    {Warp, BF16},
    {Warp, TF32},
    {Warp, S8},
    {Warp, U8},
    // Hopper would convert these to float16.
    {Warp, E4M3, 1, 89, 89, 12040, ada},
    {Warp, E4M3, 1, 100, any, 12040, ada},
    {Sparse, F16, 2, 80, any, 12050, ordered_sparsity},
    {Sparse, BF16, 2, 80, any, 12050, ordered_sparsity},
    {Sparse, S8, 2, 80, any, 12050, ordered_sparsity},
    // TF32 is left out, as this instruction would truncate it.
    {WarpGroup, F16, 2, 90, 90, 12000, hopper},
    {WarpGroup, BF16, 2, 90, 90, 12000, hopper},
    {WarpGroup, S8, 2, 90, 90, 12000, hopper},
    {WarpGroup, U8, 2, 90, 90, 12040, ".version 8.4\n.target sm_90a\n"},
    {WarpGroup, E4M3, 2, 90, 90, 12000, hopper},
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

}  // namespace vitrify::cuda

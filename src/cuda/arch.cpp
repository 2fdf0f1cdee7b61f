#include "cuda/arch.h"

#include <algorithm>
#include <array>

namespace vitrify::cuda {
namespace {

constexpr std::array<MatrixInstruction, 3> instructions{{
    {DType::F16, "f16", "m16n8k16"},
    {DType::BF16, "bf16", "m16n8k16"},
    {DType::F32, "tf32", "m16n8k8"},
}};

}  // namespace

const MatrixInstruction* matrix_instruction(DType operand, bool allow_tf32) {
  const auto* row = std::ranges::find(instructions, operand, &MatrixInstruction::operand);
  return row == instructions.end() || (operand == DType::F32 && !allow_tf32) ? nullptr : row;
}

}  // namespace vitrify::cuda

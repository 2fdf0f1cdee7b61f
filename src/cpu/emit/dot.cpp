#include "cpu/emit/dot.h"

#include <llvm/IR/IntrinsicsAArch64.h>
#include <llvm/IR/IntrinsicsX86.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "codegen/arithmetic.h"
#include "codegen/state.h"
#include "cpu/emit/builder.h"

namespace vitrify::cpu {

using codegen::Value;

namespace {

struct Instruction {
  DType element;
  int lanes;
  llvm::Intrinsic::ID intrinsic;
  Unit unit = Unit::Lanes;
};

constexpr std::array<Instruction, 9> instructions{{
    {DType::I16, 4, llvm::Intrinsic::x86_sse2_pmadd_wd},
    {DType::I16, 8, llvm::Intrinsic::x86_avx2_pmadd_wd},
    {DType::I16, 16, llvm::Intrinsic::x86_avx512_pmaddw_d_512},
    {DType::U8, 8, llvm::Intrinsic::x86_avx512_vpdpbusd_256},
    {DType::U8, 16, llvm::Intrinsic::x86_avx512_vpdpbusd_512},
    {DType::BF16, 16, llvm::Intrinsic::x86_avx512bf16_dpbf16ps_512},
    {DType::I8, 4, llvm::Intrinsic::aarch64_neon_sdot},
    {DType::I8, 4, llvm::Intrinsic::aarch64_neon_smmla, Unit::Blocks},
    {DType::BF16, 4, llvm::Intrinsic::aarch64_neon_bfmmla, Unit::Blocks},
}};

/// For vectors of 16, 32 and 64 bytes.
constexpr std::array pair_instructions{llvm::Intrinsic::x86_ssse3_pmadd_ub_sw_128,
                                       llvm::Intrinsic::x86_avx2_pmadd_ub_sw,
                                       llvm::Intrinsic::x86_avx512_pmaddubs_w_512};

/// Element `i` of each lane, widened.
Value element_of(const Value& words, DType element, int i) {
  const int bits = 8 * size_in_bytes(element);
  if (element == DType::U8) return (words >> (i * bits)) & 0xff;
  const Value at_top = words << (32 - (i + 1) * bits);
  return is_float(element) ? bit_cast(at_top & -(1 << 16), DType::F32) : at_top >> (32 - bits);
}

Value emulate(DType element, const Value& left, const Value& right, Value sums) {
  for (int i = 0; i < 4 / size_in_bytes(element); ++i) {
    sums = mul_add(element_of(left, element, i),
                   element_of(right, element == DType::U8 ? DType::I8 : element, i), sums);
  }
  return sums;
}

Value issue(Unit unit, DType element, const Value& left, const Value& right, const Value& sums) {
  const auto* row = std::ranges::find_if(instructions, [&](const Instruction& each) {
    return each.unit == unit && each.element == element && each.lanes == sums.lanes;
  });
  expect(row != instructions.end(), "a processor's dot product has an instruction");

  // The types that LLVM gives the operands differ between its releases.
  llvm::IRBuilder<>& ir = ir_of(sums);
  llvm::Type* result = sums.raw->getType();
  std::vector<llvm::Type*> overloads;
  if (llvm::Intrinsic::isOverloaded(row->intrinsic)) {
    overloads = {result,
                 sums.builder->state().type(element, 4 / size_in_bytes(element) * sums.lanes)};
  }
  const llvm::FunctionType* type =
      llvm::Intrinsic::getType(ir.getContext(), row->intrinsic, overloads);
  const bool accumulates = type->getNumParams() == 3;
  std::vector<llvm::Value*> arguments;
  if (accumulates) arguments.push_back(sums.raw);
  for (const Value& side : {left, right}) {
    arguments.push_back(ir.CreateBitCast(splat(side, sums.lanes).raw, type->params().back()));
  }
  const Value products = like(sums, ir.CreateIntrinsic(result, row->intrinsic, arguments));
  return accumulates ? products : sums + products;
}

}  // namespace

Value reinterpret(const Value& value, DType dtype) {
  const int lanes = value.lanes * size_in_bytes(value.dtype) / size_in_bytes(dtype);
  llvm::Type* type = value.builder->state().type(dtype, lanes);
  return {value.builder, ir_of(value).CreateBitCast(value.raw, type), dtype, lanes};
}

Value dot(DType element, const Value& left, const Value& right, const Value& sums) {
  const Isa& isa = Builder::of(sums).target().isa;
  if (element == DType::I8 && isa.integer_dot() == DType::U8)
    return dot(DType::U8, right, left, sums);
  if (isa.emulates_dots) return emulate(element, left, right, sums);
  return issue(Unit::Lanes, element, left, right, sums);
}

Value multiply_blocks(DType element, const Value& left, const Value& right, const Value& sums) {
  if (!Builder::of(sums).target().isa.emulates_dots) {
    return issue(Unit::Blocks, element, left, right, sums);
  }
  Value total = sums;
  for (const int word : {0, 1}) {
    total =
        emulate(element, codegen::shuffle(left, left, std::array{word, word, 2 + word, 2 + word}),
                codegen::shuffle(right, right, std::array{word, 2 + word, word, 2 + word}), total);
  }
  return total;
}

Value dot_of_pairs(const Value& left, const Value& right) {
  const Value pairs = reinterpret(left, DType::I16);
  if (Builder::of(left).target().isa.emulates_dots) {
    const Value codes = reinterpret(right, DType::I16);
    return ((pairs << 8) >> 8) * (codes & 0xff) + (pairs >> 8) * (codes >> 8);
  }
  const llvm::Intrinsic::ID intrinsic = pair_instructions.at(left.lanes / 8);
  return like(pairs, ir_of(left).CreateIntrinsic(
                         pairs.raw->getType(), intrinsic,
                         {reinterpret(right, DType::U8).raw, reinterpret(left, DType::I8).raw}));
}

}  // namespace vitrify::cpu

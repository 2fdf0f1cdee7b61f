#include "codegen/arithmetic.h"

#include <llvm/Analysis/ConstantFolding.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "codegen/half.h"
#include "codegen/state.h"

namespace vitrify::codegen {
namespace {

using Op = llvm::Instruction;
using Comparison = llvm::CmpInst;

Value to_value(const Operand& operand, const Value& model) {
  if (!operand.number()) return operand.value();
  const Scalar number = *operand.number();
  if (!is_float(number.dtype())) {
    return model.builder->constant(Scalar::integer(model.dtype, number.as_integer()));
  }
  expect(is_float(model.dtype) || number.as_real() == std::trunc(number.as_real()),
         "a fraction meets only floats");
  return model.builder->constant(Scalar::real(model.dtype, number.as_real()));
}

/// The operands as values of one dtype and one number of lanes.
template <size_t Count>
std::array<Value, Count> unify(const std::array<Operand, Count>& operands) {
  Value model;
  for (const Operand& operand : operands) {
    if (operand.number()) continue;
    const Value& value = operand.value();
    expect(value.raw != nullptr, "an operand is not empty");
    if (model && model.dtype != value.dtype) {
      fail(ErrorKind::Internal, "internal error: an operation mixes {} and {}", name(model.dtype),
           name(value.dtype));
    }
    if (!model || value.lanes > model.lanes) model = value;
  }
  expect(model.raw != nullptr, "an operation has a value among its operands");
  std::array<Value, Count> values;
  for (size_t i = 0; i < Count; ++i) values[i] = splat(to_value(operands[i], model), model.lanes);
  return values;
}

/// Picks among the forms of an instruction.
template <typename Form>
Form form_for(DType dtype, Form real, Form with_sign, Form without_sign) {
  expect(!is_half(dtype), "16-bit floats are converted before any arithmetic");
  return is_float(dtype) ? real : is_signed_integer(dtype) ? with_sign : without_sign;
}

/// The result, if one operand is a constant that leaves the other unchanged or swallows it.
llvm::Value* shortcut(Op::BinaryOps op, llvm::Value* a, llvm::Value* b) {
  llvm::Type* type = a->getType();
  if (type->isFPOrFPVectorTy() || !(llvm::isa<llvm::Constant>(a) || llvm::isa<llvm::Constant>(b))) {
    return nullptr;
  }
  if (b == llvm::ConstantExpr::getBinOpIdentity(op, type, /*AllowRHSConstant=*/true)) return a;
  if (a == llvm::ConstantExpr::getBinOpIdentity(op, type)) return b;
  llvm::Value* absorber = llvm::ConstantExpr::getBinOpAbsorber(op, type);
  return a == absorber || b == absorber ? absorber : nullptr;
}

Value binary(const Operand& a, const Operand& b, Op::BinaryOps real, Op::BinaryOps with_sign,
             Op::BinaryOps without_sign) {
  const auto [x, y] = unify<2>({a, b});
  const Op::BinaryOps op = form_for(x.dtype, real, with_sign, without_sign);
  expect(op != Op::BinaryOpsEnd, "an operation on bits is given no floats");
  llvm::Value* known = shortcut(op, x.raw, y.raw);
  return like(x, known != nullptr ? known : ir_of(x).CreateBinOp(op, x.raw, y.raw));
}

Value bitwise(const Operand& a, const Operand& b, Op::BinaryOps op) {
  return binary(a, b, Op::BinaryOpsEnd, op, op);
}

Value compare(const Operand& a, const Operand& b, Comparison::Predicate real,
              Comparison::Predicate with_sign, Comparison::Predicate without_sign) {
  const auto [x, y] = unify<2>({a, b});
  const Comparison::Predicate predicate = form_for(x.dtype, real, with_sign, without_sign);
  return {x.builder, ir_of(x).CreateCmp(predicate, x.raw, y.raw), DType::Bool, x.lanes};
}

/// Calls an intrinsic that is overloaded on the type of its first argument, or folds the call.
llvm::Value* intrinsic(llvm::IRBuilder<>& ir, llvm::Intrinsic::ID id,
                       llvm::ArrayRef<llvm::Value*> arguments) {
  llvm::CallInst* call = ir.CreateIntrinsic(id, {arguments[0]->getType()}, arguments);
  llvm::Constant* folded = llvm::ConstantFoldInstruction(call, call->getModule()->getDataLayout());
  if (folded == nullptr) return call;
  call->eraseFromParent();
  return folded;
}

Value on_floats(llvm::Intrinsic::ID id, std::initializer_list<Value> arguments) {
  const Value& first = *arguments.begin();
  expect(is_float(first.dtype) && !is_half(first.dtype), "the operand is float32 or float64");
  llvm::SmallVector<llvm::Value*, 3> raw;
  for (const Value& argument : arguments) raw.push_back(argument.raw);
  return like(first, intrinsic(ir_of(first), id, raw));
}

Value cast(Op::CastOps op, const Value& a, DType dtype) {
  llvm::Type* type = a.builder->state().type(dtype, a.lanes);
  return {a.builder, ir_of(a).CreateCast(op, a.raw, type), dtype, a.lanes};
}

/// Every processor with FMA converts float16 too. Constants fold alike on all.
bool converts_float16(const Value& a) {
  return a.builder->machine().has_fma || llvm::isa<llvm::Constant>(a.raw);
}

Value widen_half(const Value& a) {
  if (a.dtype == DType::BF16) return widen_bfloat16(a);
  if (!converts_float16(a)) return widen_float16(a);
  llvm::IRBuilder<>& ir = ir_of(a);
  llvm::Value* half = ir.CreateBitCast(a.raw, a.raw->getType()->getWithNewType(ir.getHalfTy()));
  return cast(Op::FPExt, like(a, half), DType::F32);
}

Value narrow_to_half(const Value& a, DType dtype) {
  if (dtype == DType::BF16) return narrow_to_bfloat16(a);
  if (!converts_float16(a)) return narrow_to_float16(a);
  llvm::IRBuilder<>& ir = ir_of(a);
  // The fence keeps LLVM from merging this with an earlier conversion into one that has no
  // instruction, and would call a compiler's support library.
  llvm::Value* single =
      llvm::isa<llvm::Constant>(a.raw) ? a.raw : ir.CreateArithmeticFence(a.raw, a.raw->getType());
  llvm::Value* half = ir.CreateFPTrunc(single, a.raw->getType()->getWithNewType(ir.getHalfTy()));
  return cast(Op::BitCast, like(a, half), dtype);
}

/// Narrow types wrap, by way of the type through which PyTorch's conversion goes.
Value float_to_integer(const Value& a, DType dtype) {
  const bool wide = dtype == DType::I64 || (dtype == DType::U8 && a.dtype == DType::F64);
  Value whole = cast(Op::FPToSI, a, wide ? DType::I64 : DType::I32);
  // Out of range, LLVM's result is poison. Frozen, it is what the processor gives; a constant takes
  // what x86 would.
  if (llvm::isa<llvm::Constant>(a.raw)) {
    whole = select(abs(a) < (wide ? 0x1p63 : 0x1p31), whole, wide ? INT64_MIN : INT32_MIN);
  } else {
    whole.raw = ir_of(a).CreateFreeze(whole.raw);
  }
  // PyTorch makes uint8 by way of int64. A float32 past int32 is a multiple of 256, as x86's answer
  // for it is, but others saturate.
  if (dtype == DType::U8 && !wide && a.builder->machine().saturates) {
    whole = select(a < 0x1p31, whole, 0);
  }
  return convert(whole, dtype);
}

}  // namespace

Value operator+(const Operand& a, const Operand& b) {
  return binary(a, b, Op::FAdd, Op::Add, Op::Add);
}
Value operator-(const Operand& a, const Operand& b) {
  return binary(a, b, Op::FSub, Op::Sub, Op::Sub);
}
Value operator*(const Operand& a, const Operand& b) {
  return binary(a, b, Op::FMul, Op::Mul, Op::Mul);
}
Value operator/(const Operand& a, const Operand& b) {
  return binary(a, b, Op::FDiv, Op::SDiv, Op::UDiv);
}
Value operator%(const Operand& a, const Operand& b) {
  return binary(a, b, Op::FRem, Op::SRem, Op::URem);
}
Value operator-(const Value& a) {
  return form_for(a.dtype, true, false, false) ? like(a, ir_of(a).CreateFNeg(a.raw)) : 0 - a;
}
Value operator&(const Operand& a, const Operand& b) { return bitwise(a, b, Op::And); }
Value operator|(const Operand& a, const Operand& b) { return bitwise(a, b, Op::Or); }
Value operator^(const Operand& a, const Operand& b) { return bitwise(a, b, Op::Xor); }
Value operator~(const Value& a) { return a ^ -1; }
Value operator<<(const Operand& a, const Operand& b) { return bitwise(a, b, Op::Shl); }
Value operator>>(const Operand& a, const Operand& b) {
  return binary(a, b, Op::BinaryOpsEnd, Op::AShr, Op::LShr);
}

Value operator<(const Operand& a, const Operand& b) {
  return compare(a, b, Comparison::FCMP_OLT, Comparison::ICMP_SLT, Comparison::ICMP_ULT);
}
Value operator<=(const Operand& a, const Operand& b) {
  return compare(a, b, Comparison::FCMP_OLE, Comparison::ICMP_SLE, Comparison::ICMP_ULE);
}
Value operator>(const Operand& a, const Operand& b) {
  return compare(a, b, Comparison::FCMP_OGT, Comparison::ICMP_SGT, Comparison::ICMP_UGT);
}
Value operator>=(const Operand& a, const Operand& b) {
  return compare(a, b, Comparison::FCMP_OGE, Comparison::ICMP_SGE, Comparison::ICMP_UGE);
}
Value equal(const Operand& a, const Operand& b) {
  return compare(a, b, Comparison::FCMP_OEQ, Comparison::ICMP_EQ, Comparison::ICMP_EQ);
}
Value not_equal(const Operand& a, const Operand& b) {
  return compare(a, b, Comparison::FCMP_UNE, Comparison::ICMP_NE, Comparison::ICMP_NE);
}

Value select(const Value& condition, const Operand& a, const Operand& b) {
  expect(condition && condition.dtype == DType::Bool, "a condition is a bool");
  if (a.number() && b.number()) {
    const DType dtype = std::max(a.number()->dtype(), b.number()->dtype());
    return select(condition, to_value(a, {condition.builder, nullptr, dtype}), b);
  }
  const auto [x, y] = unify<2>({a, b});
  const int lanes = std::max(condition.lanes, x.lanes);
  if (const std::optional<Scalar> known = condition.uniform_constant()) {
    return splat(known->as_integer() != 0 ? x : y, lanes);
  }
  const Value mask = splat(condition, lanes);
  const Value chosen = splat(x, lanes);
  return like(chosen, ir_of(x).CreateSelect(mask.raw, chosen.raw, splat(y, lanes).raw));
}

Pointer select(const Value& condition, const Pointer& a, const Pointer& b) {
  expect(condition && condition.dtype == DType::Bool && condition.lanes == 1 && a.dtype == b.dtype,
         "a bool scalar selects between pointers of one dtype");
  if (const std::optional<int64_t> known = condition.constant()) return *known != 0 ? a : b;
  return {a.builder, ir_of(condition).CreateSelect(condition.raw, a.raw, b.raw), a.dtype,
          a.read_only && b.read_only};
}

Value max(const Operand& a, const Operand& b) {
  const auto [x, y] = unify<2>({a, b});
  return select(x > y, x, y);
}

Value min(const Operand& a, const Operand& b) {
  const auto [x, y] = unify<2>({a, b});
  return select(x < y, x, y);
}

Value mul_add(const Operand& a, const Operand& b, const Operand& c) {
  const auto [x, y, z] = unify<3>({a, b, c});
  if (!is_float(x.dtype) || !x.builder->machine().has_fma) return x * y + z;
  return on_floats(llvm::Intrinsic::fma, {x, y, z});
}

Value floor_div(const Operand& a, const Operand& b) {
  const auto [x, y] = unify<2>({a, b});
  expect(is_signed_integer(x.dtype), "floor_div is given signed integers");
  if (const std::optional<Scalar> known = y.uniform_constant(); known && known->as_integer() > 0) {
    const auto divisor = static_cast<uint64_t>(known->as_integer());
    if (llvm::isPowerOf2_64(divisor)) return x >> llvm::Log2_64(divisor);
    // For a negative x, x // y is ~(~x // y).
    const Value sign = x >> (8 * size_in_bytes(x.dtype) - 1);
    return unsigned_div(x ^ sign, y) ^ sign;
  }
  const Value remainder = x % y;
  return x / y - convert(not_equal(remainder, 0) & ((remainder ^ y) < 0), x.dtype);
}

Value unsigned_div(const Operand& a, const Operand& b) { return bitwise(a, b, Op::UDiv); }

Value abs(const Value& a) {
  if (is_float(a.dtype)) return on_floats(llvm::Intrinsic::fabs, {a});
  if (!is_signed_integer(a.dtype)) return a;
  llvm::Value* lowest_is_poison = ir_of(a).getFalse();
  return like(a, intrinsic(ir_of(a), llvm::Intrinsic::abs, {a.raw, lowest_is_poison}));
}

Value sqrt(const Value& a) { return on_floats(llvm::Intrinsic::sqrt, {a}); }
Value floor(const Value& a) { return on_floats(llvm::Intrinsic::floor, {a}); }
Value ceil(const Value& a) { return on_floats(llvm::Intrinsic::ceil, {a}); }
Value trunc(const Value& a) { return on_floats(llvm::Intrinsic::trunc, {a}); }
Value round_to_even(const Value& a) { return on_floats(llvm::Intrinsic::roundeven, {a}); }

Value copy_sign(const Value& magnitude, const Value& sign) {
  const auto [x, y] = unify<2>({magnitude, sign});
  return on_floats(llvm::Intrinsic::copysign, {x, y});
}

Value convert(const Value& a, DType dtype) {
  expect(a.raw != nullptr, "an operand is not empty");
  if (a.dtype == dtype) return a;
  if (is_half(a.dtype) || is_half(dtype)) {
    if (a.dtype == DType::F64) return convert(round_to_odd(a), dtype);
    if (a.dtype != DType::F32 && dtype != DType::F32) return convert(convert(a, DType::F32), dtype);
    const Value own =
        llvm::isa<llvm::Constant>(a.raw) ? Value() : a.builder->convert_half(a, dtype);
    return own ? own : dtype == DType::F32 ? widen_half(a) : narrow_to_half(a, dtype);
  }
  if (dtype == DType::Bool) return not_equal(a, 0);
  if (is_float(a.dtype)) {
    if (!is_float(dtype)) return float_to_integer(a, dtype);
    return cast(dtype == DType::F64 ? Op::FPExt : Op::FPTrunc, a, dtype);
  }
  const bool has_sign = is_signed_integer(a.dtype);
  if (is_float(dtype)) return cast(Op::SIToFP, has_sign ? a : convert(a, DType::I32), dtype);
  llvm::Type* type = a.builder->state().type(dtype, a.lanes);
  return {a.builder, ir_of(a).CreateIntCast(a.raw, type, has_sign), dtype, a.lanes};
}

Value bit_cast(const Value& a, DType dtype) {
  if (a.dtype == dtype) return a;
  expect(size_in_bytes(a.dtype) == size_in_bytes(dtype) && a.dtype != DType::Bool &&
             dtype != DType::Bool,
         "a bit cast is between numbers of one size");
  return cast(Op::BitCast, a, dtype);
}

Value call_libm(std::string_view function, const Values& arguments) {
  return arguments.at(0).builder->math(function, arguments);
}

Value splat(const Value& a, int lanes) {
  if (a.lanes == lanes) return a;
  expect(a.lanes == 1 && lanes > 1, "vectors that meet have equally many lanes");
  return {a.builder, ir_of(a).CreateVectorSplat(lanes, a.raw), a.dtype, lanes};
}

Value extract(const Value& vector, int lane) {
  if (vector.lanes == 1) return vector;
  expect(lane >= 0 && lane < vector.lanes, "a lane is within its vector");
  return {vector.builder, ir_of(vector).CreateExtractElement(vector.raw, lane), vector.dtype};
}

Value shuffle(const Value& a, const Value& b, std::span<const int> lanes) {
  const auto [x, y] = unify<2>({a, b});
  const int width = x.lanes;
  const auto within = [&](int lane) { return lane >= 0 && lane < 2 * width; };
  expect(!lanes.empty() && std::ranges::all_of(lanes, within), "a shuffle picks lanes that exist");
  if (lanes.size() == 1) return extract(lanes[0] < width ? x : y, lanes[0] % width);
  llvm::IRBuilder<>& ir = ir_of(x);
  const auto as_vector = [&](const Value& value) {
    return width == 1 ? ir.CreateVectorSplat(1, value.raw) : value.raw;
  };
  llvm::Value* first = as_vector(x);
  llvm::Value* raw =
      ir.CreateShuffleVector(first, as_vector(y), llvm::ArrayRef(lanes.data(), lanes.size()));
  return {x.builder, raw, x.dtype, static_cast<int>(lanes.size())};
}

Value any(const Value& mask) {
  expect(mask && mask.dtype == DType::Bool, "a mask is a bool");
  if (mask.lanes == 1) return mask;
  llvm::Value* raw = intrinsic(ir_of(mask), llvm::Intrinsic::vector_reduce_or, {mask.raw});
  return {mask.builder, raw, DType::Bool};
}

}  // namespace vitrify::codegen

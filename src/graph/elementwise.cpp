#include "graph/elementwise.h"

#include <array>

#include "base/error.h"

namespace vitrify {
namespace {

#define VITRIFY_ROW(identifier, name, arity, operands, cost) \
  ElementOpInfo{ElementOp::identifier, name, arity, Operands::operands, cost},
constexpr std::array table{VITRIFY_ELEMENT_OPS(VITRIFY_ROW)};
#undef VITRIFY_ROW

}  // namespace

bool ElementOpInfo::accepts(DType dtype) const {
  if (is_half(dtype)) return operands == Operands::Any;
  switch (operands) {
    case Operands::Numbers: return dtype != DType::Bool;
    case Operands::Floats: return is_float(dtype);
    case Operands::Integers: return is_integer(dtype);
    case Operands::Bits: return !is_float(dtype);
    default: return true;
  }
}

std::span<const ElementOpInfo> element_ops() { return table; }

const ElementOpInfo& info(ElementOp op) { return table.at(static_cast<size_t>(op)); }

DType result_dtype(ElementOp op, DType operand) {
  return info(op).operands == Operands::Compared ? DType::Bool : operand;
}

Scalar identity(ElementOp op, DType dtype) {
  switch (op) {
    case ElementOp::Add: return Scalar::integer(dtype, 0);
    case ElementOp::Mul: return Scalar::integer(dtype, 1);
    case ElementOp::Max: return Scalar::lowest(dtype);
    case ElementOp::Min: return Scalar::highest(dtype);
    default: fail(ErrorKind::Invalid, "{} cannot be used to reduce", info(op).name);
  }
}

}  // namespace vitrify

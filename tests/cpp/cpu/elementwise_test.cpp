#include "codegen/elementwise.h"

#include <gmock/gmock.h>

#include "elements.h"
#include "harness.h"

namespace vitrify::cpu {
namespace {

using namespace cpu::harness;
using enum ElementOp;

/// Twelve values, so that every combination of them fills whole vectors of 4.
std::vector<Scalar> edges(DType dtype) {
  std::vector<Scalar> values{Scalar::lowest(dtype), Scalar::highest(dtype)};
  const double bits = 8 * size_in_bytes(dtype);
  for (const double value :
       is_float(dtype)
           ? std::array{0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, 0.3, 40.0, not_a_number}
           : std::array{0.0, 1.0, -1.0, 2.0, -7.0, 7.0, 100.0, -100.0, bits - 1, bits}) {
    values.push_back(Scalar::real(dtype, value));
  }
  return values;
}

int64_t on_integers(ElementOp function, DType dtype, int64_t a, int64_t b, int64_t c) {
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  const bool shifts_all_out = y >= 8U * size_in_bytes(dtype);
  switch (function) {
    case Neg: return -x;
    case Abs: return a < 0 ? -x : x;
    case Add: return x + y;
    case Sub: return x - y;
    case Mul: return x * y;
    case MulAdd: return x * y + c;
    case Div: return b == -1 ? -x : a / b;
    case Rem: return b == -1 ? 0 : a % b;
    case Max: return std::max(a, b);
    case Min: return std::min(a, b);
    case Equal: return a == b;
    case NotEqual: return a != b;
    case Less: return a < b;
    case LessEqual: return a <= b;
    case Not: return dtype == DType::Bool ? 1 - a : ~a;
    case And: return a & b;
    case Or: return a | b;
    case Xor: return a ^ b;
    case ShiftLeft: return shifts_all_out ? 0 : x << y;
    case ShiftRight: return a >> (shifts_all_out ? 63 : b);
    default: throw std::logic_error("the operation has no reference");
  }
}

double on_reals(ElementOp function, double a, double b, double c) {
  switch (function) {
    case Neg: return -a;
    case Abs: return std::abs(a);
    case Add: return a + b;
    case Sub: return a - b;
    case Mul: return a * b;
    case MulAdd: return a * b + c;
    case Div: return a / b;
    case Rem: return std::fmod(a, b);
    case Max: return std::isnan(a) || a > b ? a : b;
    case Min: return std::isnan(a) || a < b ? a : b;
    case Equal: return a == b;
    case NotEqual: return a != b;
    case Less: return a < b;
    case LessEqual: return a <= b;
    case Floor: return std::floor(a);
    case Ceil: return std::ceil(a);
    case Round: return std::nearbyint(a);
    case Trunc: return std::trunc(a);
    case CopySign: return std::copysign(a, b);
    case Sqrt: return std::sqrt(a);
    case Exp: return std::exp(a);
    case Expm1: return std::expm1(a);
    case Log: return std::log(a);
    case Log1p: return std::log1p(a);
    case Pow: return std::pow(a, b);
    case Sin: return std::sin(a);
    case Cos: return std::cos(a);
    case Tan: return std::tan(a);
    case Asin: return std::asin(a);
    case Acos: return std::acos(a);
    case Atan: return std::atan(a);
    case Atan2: return std::atan2(a, b);
    case Sinh: return std::sinh(a);
    case Cosh: return std::cosh(a);
    case Tanh: return std::tanh(a);
    case Asinh: return std::asinh(a);
    case Acosh: return std::acosh(a);
    case Atanh: return std::atanh(a);
    case Erf: return std::erf(a);
    case Erfc: return std::erfc(a);
    default: throw std::logic_error("the operation has no reference");
  }
}

bool is_right(const Isa& isa, ElementOp function, Scalar actual, Scalar a, Scalar b, Scalar c) {
  const DType dtype = c.dtype();
  if (function == Select) return same(actual, a.as_integer() != 0 ? b : c);
  if (!is_float(dtype)) {
    if ((function == Div || function == Rem) && b.as_integer() == 0) return true;  // It raises.
    const int64_t exact =
        on_integers(function, dtype, a.as_integer(), b.as_integer(), c.as_integer());
    return actual == Scalar::integer(actual.dtype(), exact);
  }
  double exact = on_reals(function, a.as_real(), b.as_real(), c.as_real());
  if (function == MulAdd) {
    const double product = Scalar::real(dtype, a.as_real() * b.as_real()).as_real();
    exact = isa.has_fma ? std::fma(a.as_real(), b.as_real(), c.as_real()) : product + c.as_real();
  }
  // math_test.cpp holds each approximation to its own bound.
  if (function >= Exp && dtype == DType::F32) return ulp_error(actual.as_real(), exact) <= 7;
  return same(actual, Scalar::real(actual.dtype(), exact));
}

/// Runs an operation on every combination of edges, as scalars, as vectors, and with each operand
/// in turn a scalar among vectors.
void check(const Isa& isa, const ElementOpInfo& row, DType dtype) {
  constexpr int lanes = 4;
  const DType result = result_dtype(row.op, dtype);
  const auto dtype_of = [&](int k) { return row.op == Select && k == 0 ? DType::Bool : dtype; };
  const int count = static_cast<int>(std::pow(12, row.arity));
  std::vector<Elements> in;
  for (int k = 0, period = 1; k < row.arity; ++k, period *= 12) {
    const std::vector<Scalar> values = edges(dtype_of(k));
    in.emplace_back(dtype_of(k));
    for (int i = 0; i < count; ++i) in.back().push(values[i / period % 12]);
  }
  // Form -2 has no vector, form -1 no scalar, and in form k operand k is a scalar.
  const int end_form = row.arity == 1 ? 0 : row.arity;
  Elements out(result, (end_form + 2) * count);
  const Runnable kernel(isa, [&](cpu::Builder& b) {
    for (int form = -2; form < end_form; ++form) {
      const int step = form == -2 ? 1 : lanes;
      b.loop(b.index(0), b.index(count), step, [&](const codegen::Value& i) {
        codegen::Values operands;
        for (int k = 0; k < row.arity; ++k) {
          operands.push_back(b.load(b.buffer(k + 1, dtype_of(k), true) + i, k == form ? 1 : step));
        }
        b.store(b.buffer(0, result, false) + (i + (form + 2) * count),
                codegen::emit_elementwise(row.op, result, operands));
      });
    }
  });
  std::vector<void*> buffers{out.data()};
  for (Elements& operand : in) buffers.push_back(operand.data());
  EXPECT_EQ(kernel(buffers) != 0, (row.op == Div || row.op == Rem) && !is_float(dtype)) << row.name;

  for (int form = -2; form < end_form; ++form) {
    for (int i = 0; i < count; ++i) {
      const auto operand = [&](int position) {
        const int k = std::min(position, row.arity - 1);
        return in[k][k == form ? i / lanes * lanes : i];
      };
      const Scalar actual = out[i + (form + 2) * count];
      ASSERT_TRUE(is_right(isa, row.op, actual, operand(0), operand(1), operand(2)))
          << row.name << " of " << name(dtype) << " " << operand(0).to_string() << ", "
          << operand(1).to_string() << ", " << operand(2).to_string() << " is "
          << actual.to_string() << " in form " << form;
    }
  }
}

VITRIFY_ON_EACH_ISA(Elementwise);

TEST_P(Elementwise, EveryOperationIsRightOnEveryDtypeThatItTakes) {
  for (const ElementOpInfo& row : element_ops()) {
    for (const DType dtype : all_dtypes) {
      const bool is_cast = row.op == Cast || row.op == BitCast;
      if (!is_cast && row.accepts(dtype) && !is_half(dtype)) check(GetParam(), row, dtype);
    }
  }
}

TEST_P(Elementwise, ABitCastKeepsTheBits) {
  std::array<int32_t, 4> data{0x3f800000, 0x40400000, 0, 0x7f800000};
  compile([&](cpu::Builder& b) {
    const codegen::Pointer p = b.buffer(0, DType::I32, false);
    const codegen::Value doubled =
        codegen::emit_elementwise(BitCast, DType::F32, {b.load(p, 4)}) * 2;
    b.store(p, codegen::emit_elementwise(BitCast, DType::I32, {doubled}));
  })({data.data()});
  EXPECT_EQ(data, (std::array{0x40000000, 0x40c00000, 0, 0x7f800000}));
}

TEST_P(Elementwise, CastsAndSelectsHalves) {
  for (const DType half : {DType::F16, DType::BF16}) {
    std::array<float, 4> data{1.5, -2, 70000, 3};
    compile([&](cpu::Builder& b) {
      const codegen::Pointer p = b.buffer(0, DType::F32, false);
      const codegen::Value narrow = codegen::emit_elementwise(Cast, half, {b.load(p, 4)});
      const codegen::Value fill = b.constant(Scalar::real(half, 0.25));
      const codegen::Value picked =
          codegen::emit_elementwise(Select, half, {b.iota(4) < 3, narrow, fill});
      b.store(p, codegen::emit_elementwise(Cast, DType::F32, {picked}));
    })({data.data()});
    EXPECT_THAT(data, testing::ElementsAre(1.5, -2, half == DType::F16 ? INFINITY : 70144, 0.25));
  }
}

TEST_P(Elementwise, OnlyActiveLanesRaiseForAZeroDivisor) {
  for (const ElementOp function : {Div, Rem}) {
    const Runnable kernel = compile([&](cpu::Builder& b) {
      const codegen::Pointer p = b.buffer(0, DType::I32, false);
      const codegen::Value x = b.load(p, 4);
      b.store(b.buffer(1, DType::I32, false),
              codegen::emit_elementwise(function, DType::I32, {x, x}, b.size(0)));
    });
    std::array in{5, 6, 0, 0};
    std::array<int, 4> out{};
    EXPECT_EQ(kernel({in.data(), out.data()}, {2}), 0U);
    EXPECT_EQ(kernel({in.data(), out.data()}, {3}), static_cast<uint32_t>(Fault::DivisionByZero));
  }
}

/// `function` of a vector and a constant, from the first buffer to that in `result_slot`.
Emit with_constant(ElementOp function, double value, bool constant_first, int result_slot = 0) {
  return [=](cpu::Builder& b) {
    const codegen::Pointer p = b.buffer(0, DType::F32, false);
    codegen::Values operands{b.load(p, 4), b.constant(Scalar::real(DType::F32, value))};
    if (constant_first) std::swap(operands[0], operands[1]);
    b.store(b.buffer(result_slot, DType::F32, false),
            codegen::emit_elementwise(function, DType::F32, operands));
  };
}

TEST_P(Elementwise, ConstantBoundsPassNanOn) {
  for (const ElementOp function : {Max, Min}) {
    for (const double bound : {0.0, not_a_number}) {
      for (const bool constant_first : {false, true}) {
        const std::array<float, 4> in{-1, 2, NAN, INFINITY};
        std::array data = in;
        compile(with_constant(function, bound, constant_first))({data.data()});
        for (size_t i = 0; i < in.size(); ++i) {
          EXPECT_EQ(ulp_error(data[i], on_reals(function, in[i], bound, 0)), 0) << in[i];
        }
      }
    }
  }
}

TEST(ElementwiseAssembly, EveryTargetCompilesEveryOperationWithNoSupportLibrary) {
  const auto emit_all = [](cpu::Builder& b) {
    const int lanes = b.target().loop_lanes();
    const codegen::Value active = b.size(0);
    int slot = 0;
    for (const ElementOpInfo& row : element_ops()) {
      for (const DType dtype : {DType::Bool, DType::I8, DType::I64, DType::F32, DType::F64}) {
        if (!row.accepts(dtype)) continue;
        codegen::Values operands;
        for (int k = 0; k < row.arity; ++k) {
          const DType own = row.op == Select && k == 0 ? DType::Bool : dtype;
          operands.push_back(b.load(b.buffer(slot++, own, true), lanes));
        }
        const DType result = row.op == Cast ? DType::I32 : result_dtype(row.op, dtype);
        b.store(b.buffer(slot++, result, false),
                codegen::emit_elementwise(row.op, result, operands, active));
      }
    }
  };
  for (const Isa& isa : known_isas()) {
    if (host_supports(isa)) continue;
    const std::string text = build(isa, emit_all).assembly();
    EXPECT_GT(occurrences(text, "\tatan2"), 0) << isa.name;
    EXPECT_EQ(occurrences(text, "\t__"), 0) << isa.name;
  }
}

TEST(ElementwiseAssembly, ReluIsOneInstruction) {
  for (const char* isa : {"sse4", "avx2", "avx512"}) {
    // In place, LLVM 22 would only store zeros, under a mask.
    const std::string text = build(isa_named(isa), with_constant(Max, 0, false, 1)).assembly();
    EXPECT_EQ(occurrences(text, "maxps"), 1) << text;
    EXPECT_EQ(occurrences(text, "cmp"), 0) << text;
  }
}

}  // namespace
}  // namespace vitrify::cpu

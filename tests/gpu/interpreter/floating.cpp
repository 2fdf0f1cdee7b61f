// Floating-point arithmetic. Approximate instructions give the C library's answer, and 16-bit ones
// are computed in a wider format and rounded.
#include <cfenv>
#include <cmath>
#include <limits>

#include "lanewise.h"

namespace ptx {
namespace {

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

// A card has one NaN of 32 bits, and code that rounds by adding to the bits can trip on it.
template <class T>
T canonical(T a) {
  if constexpr (sizeof(T) == 4) return std::isnan(a) ? std::bit_cast<float>(0x7fffffff) : a;
  return a;
}

// A number wins over NaN, and -0 is less than +0.
template <bool Least, class T>
T extreme(T a, T b) {
  const auto x = std::bit_cast<BitsOf<T>>(a), y = std::bit_cast<BitsOf<T>>(b);
  const T tie = std::bit_cast<T>(Least ? x | y : x & y);
  const T other = (Least ? a < b : a > b) | std::isnan(b) ? a : b;
  return canonical(a == b ? tie : other);
}

template <class T>
Operation arithmetic(std::string_view name) {
  if (name == "add") return lanewise([](T a, T b) { return canonical(a + b); });
  if (name == "sub") return lanewise([](T a, T b) { return canonical(a - b); });
  if (name == "mul") return lanewise([](T a, T b) { return canonical(a * b); });
  if (name == "div") return lanewise([](T a, T b) { return canonical(a / b); });
  if (name == "fma" || name == "mad") {
    return lanewise([](T a, T b, T c) { return canonical(std::fma(a, b, c)); });
  }
  if (name == "min") return lanewise([](T a, T b) { return extreme<true>(a, b); });
  if (name == "max") return lanewise([](T a, T b) { return extreme<false>(a, b); });
  if (name == "copysign") return lanewise([](T a, T b) { return std::copysign(b, a); });
  if (name == "abs") return lanewise([](T a) { return std::abs(a); });
  if (name == "neg") return lanewise([](T a) { return -a; });
  if (name == "sqrt") return lanewise([](T a) { return canonical(std::sqrt(a)); });
  if (name == "rcp") return lanewise([](T a) { return canonical(1 / a); });
  if (name == "rsqrt") return lanewise([](T a) { return canonical(1 / std::sqrt(a)); });
  if constexpr (sizeof(T) == 4) {
    if (name == "ex2") return lanewise([](T a) { return canonical(std::exp2(a)); });
    if (name == "lg2") return lanewise([](T a) { return canonical(std::log2(a)); });
    if (name == "sin") return lanewise([](T a) { return canonical(std::sin(a)); });
    if (name == "cos") return lanewise([](T a) { return canonical(std::cos(a)); });
    if (name == "tanh") return lanewise([](T a) { return canonical(std::tanh(a)); });
  }
  return {};
}

// Each comparison is the set of outcomes for which it holds.
enum Outcome : uint32_t { less = 1, equal = 2, greater = 4, unordered = 8 };

template <class T>
Operation comparison() {
  return lanewise([](T a, T b, uint32_t outcomes) {
    const uint32_t outcome = (a < b) * less | (a == b) * equal | (a > b) * greater;
    return ((outcome ? outcome : unordered) & outcomes) != 0;
  });
}

enum Class : uint32_t { zero = 1, subnormal = 2, normal = 4, infinite = 8, not_number = 16 };

template <class T>
Operation classification() {
  return lanewise([](T a, uint32_t classes) {
    using Limits = std::numeric_limits<T>;
    const T size = std::abs(a);
    const Class found = size == 0               ? zero
                        : size < Limits::min()  ? subnormal
                        : size <= Limits::max() ? normal
                        : std::isinf(size)      ? infinite
                                                : not_number;
    return (found & classes) != 0;
  });
}

void with_rounding(Warp& warp, const Instruction& instruction, Mask mask) {
  std::fesetround(static_cast<int>(instruction.mode));
  instruction.inner(warp, instruction, mask);
  std::fesetround(FE_TONEAREST);
}

// One number of an operand, in the format that it is computed in.
Value number(Decoder& decoder, size_t index, Type type, Type working, bool high, bool flushes) {
  Value value = decoder.source(index, type);
  type.pair = false;
  if (high) value = decoder.apply(lanewise([](uint32_t a) { return a >> 16; }), {value});
  if (flushes) value = flush_subnormal(decoder, value, type);
  return convert_float(decoder, value, working, type);
}

void decode_comparison(Decoder& decoder, Type type, bool flushes) {
  // The position of each, from one, is its set of outcomes.
  const int test = decoder.take_any(
      {"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
  if (test < 0) decoder.refuse();
  const Type working = type.wide() ? f64 : f32;
  const auto compare = [&](bool high) {
    return decoder.apply(
        type.wide() ? comparison<double>() : comparison<float>(),
        {number(decoder, 1, type, working, high, flushes),
         number(decoder, 2, type, working, high, flushes), decoder.constant(test + 1)});
  };
  if (!type.pair) return assign_comparison(decoder, compare(false));
  for (const bool high : {false, true}) {
    decoder.assign(decoder.elements(0, 2)[high], compare(high), predicate);
  }
}

void decode_test(Decoder& decoder, Type type) {
  constexpr uint32_t classes[] = {
      zero | subnormal | normal, infinite, ~not_number, not_number, zero | normal, subnormal};
  const int test =
      decoder.take_any({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
  if (test < 0 || type.bits < 32) decoder.refuse();
  decoder.assign(decoder.apply(type.wide() ? classification<double>() : classification<float>(),
                               {decoder.source(1, type), decoder.constant(classes[test])}),
                 predicate);
}

void decode_arithmetic(Decoder& decoder, Type type, bool flushes) {
  constexpr int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  const std::string_view name = decoder.name();
  const int rounding = decoder.take_any({"rn", "rz", "rm", "rp"});
  const bool approximate = decoder.take("approx"), saturates = decoder.take("sat");
  const bool keeps_nan = (name == "min" || name == "max") && decoder.take("NaN");
  if (name == "div") decoder.take("full");
  const Type single{type.kind, type.bits};
  const Type working = type.wide() || (type.bits == 16 && name == "fma") ? f64 : f32;
  Operation operation = working.wide() ? arithmetic<double>(name) : arithmetic<float>(name);
  if (approximate && name == "div") {
    // As documented: the reciprocal of a divisor above 2^126 is flushed to zero.
    operation = lanewise(
        [](float a, float b) { return canonical(a * (std::abs(b) > 0x1p126F ? 0 : 1 / b)); });
  }
  const bool binary = name == "add" || name == "sub" || name == "mul" || name == "div" ||
                      name == "min" || name == "max" || name == "copysign";
  const size_t arity = name == "fma" || name == "mad" ? 3 : binary ? 2 : 1;
  if (!operation.handler || decoder.operand_count() != arity + 1) decoder.refuse();
  const auto compute = [&](bool high) {
    std::vector<Value> inputs;
    for (size_t i = 1; i <= arity; ++i) {
      inputs.push_back(number(decoder, i, type, working, high, flushes));
    }
    Value result = decoder.temporary(working.wide());
    Instruction& instruction = decoder.emit(operation.handler, {result}, inputs);
    if (rounding > 0) {
      instruction.inner = std::exchange(instruction.handler, with_rounding);
      instruction.mode = modes[rounding];
    }
    if (keeps_nan) {
      result = decoder.apply(lanewise([](float r, float a, float b) {
                               return canonical(a != a ? a : b != b ? b : r);
                             }),
                             {result, inputs[0], inputs[1]});
    }
    if (saturates) result = saturate(decoder, result, working);
    result = convert_float(decoder, result, single, working);
    return flushes ? flush_subnormal(decoder, result, single) : result;
  };
  const Value low = compute(false);
  decoder.assign(type.pair ? pack_halves(decoder, low, compute(true)) : low, type);
}

}  // namespace

Value flush_subnormal(Decoder& decoder, Value value, Type type) {
  if (type.wide()) {
    return decoder.apply(
        lanewise([](uint64_t a) { return a & 0x7ffULL << 52 ? a : a & 1ULL << 63; }), {value});
  }
  const uint32_t exponent = type.bits == 32 ? 0x7f800000 : type.kind == 'f' ? 0x7c00 : 0x7f80;
  return decoder.apply(
      lanewise([](uint32_t a, uint32_t field, uint32_t sign) { return a & field ? a : a & sign; }),
      {value, decoder.constant(exponent), decoder.constant(1U << (type.bits - 1))});
}

Value saturate(Decoder& decoder, Value value, Type type) {
  return decoder.apply(type.wide() ? lanewise([](double a) { return a > 1   ? 1
                                                                    : a > 0 ? a
                                                                            : 0; })
                                   : lanewise([](float a) { return a > 1   ? 1
                                                                   : a > 0 ? a
                                                                           : 0; }),
                       {value});
}

bool decode_floating(Decoder& decoder) {
  const std::string_view name = decoder.name();
  if (!decoder.peek_type().is_float() || name == "mov" || name == "selp") return false;
  const Type type = decoder.take_type();
  const bool flushes = decoder.take("ftz");
  if (name == "setp") {
    decode_comparison(decoder, type, flushes);
  } else if (name == "testp") {
    decode_test(decoder, type);
  } else {
    decode_arithmetic(decoder, type, flushes);
  }
  return true;
}

}  // namespace ptx

// cvt. Common forms are vectorised, and the others go through long double, which holds any source.
#include <algorithm>
#include <cmath>
#include <limits>

#include "half.h"
#include "lanewise.h"

namespace ptx {
namespace {

static_assert(std::numeric_limits<long double>::digits >= 64);

long double to_integral(long double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::nearest_even: return std::rint(value);
    case Rounding::zero: return std::trunc(value);
    case Rounding::down: return std::floor(value);
    case Rounding::up: return std::ceil(value);
    default: return std::round(value);
  }
}

uint64_t encode_float(long double value, Type type, Rounding rounding) {
  const int exponent_bits = type.wide() ? 11 : type == Type{'f', 16} ? 5 : 8;
  const int fraction = type.kind == 't' ? 10 : type.bits - 1 - exponent_bits;
  const int padding = type.bits - 1 - exponent_bits - fraction;
  const uint64_t sign = uint64_t{1} << (type.bits - 1);
  if (value != value) return (sign - 1) >> padding << padding;
  const bool negative = std::signbit(value);
  const uint64_t infinity = ((uint64_t{1} << exponent_bits) - 1) << fraction;
  uint64_t size = value == 0 ? 0 : infinity;
  if (value != 0 && std::isfinite(value)) {
    const int least = 2 - (1 << (exponent_bits - 1));
    const int exponent = std::max(std::ilogb(value), least);
    const long double steps = to_integral(std::scalbn(value, fraction - exponent), rounding);
    size = (static_cast<uint64_t>(exponent - least) << fraction) +
           static_cast<uint64_t>(std::abs(steps));
    const bool inwards =
        rounding == Rounding::zero || rounding == (negative ? Rounding::up : Rounding::down);
    size = std::min(size, infinity - inwards);
  }
  return size << padding | (negative ? sign : 0);
}

uint64_t encode_integer(long double value, Type type, Rounding rounding, bool from_double) {
  if (value != value) return from_double || type.wide() ? uint64_t{1} << (type.bits - 1) : 0;
  const bool is_signed = type.kind == 's';
  const long double limit = std::scalbn(1.0L, type.bits - is_signed);
  value = std::clamp(to_integral(value, rounding), is_signed ? -limit : 0, limit - 1);
  return is_signed ? static_cast<int64_t>(value) : static_cast<uint64_t>(value);
}

struct Conversion {
  char to_kind;
  uint8_t to_bits;
  char from_kind;
  Rounding rounding;
};

// The source is a 64-bit integer, or a double that was widened from a float if its kind is 'w'.
void convert_exactly(Warp& warp, const Instruction& instruction, Mask mask) {
  const auto conversion = std::bit_cast<Conversion>(instruction.mode);
  const Type to{conversion.to_kind, conversion.to_bits};
  FOR_LANES(lane, mask) {
    const uint64_t bits = warp.at<uint64_t>(instruction.operands[1])[lane];
    long double value = std::bit_cast<double>(bits);
    if (conversion.from_kind == 's') value = static_cast<int64_t>(bits);
    if (conversion.from_kind == 'u') value = bits;
    const uint64_t result =
        to.is_float() ? encode_float(value, to, conversion.rounding)
                      : encode_integer(value, to, conversion.rounding, conversion.from_kind == 'f');
    if (to.wide()) {
      warp.at<uint64_t>(instruction.operands[0])[lane] = result;
    } else {
      warp.at(instruction.operands[0])[lane] = result;
    }
  }
}

Value widen_integer(Decoder& decoder, Value value, Type from) {
  if (from.wide()) return value;
  return decoder.apply(from.kind == 's' ? lanewise([](int32_t a) { return int64_t{a}; })
                                        : lanewise([](uint32_t a) { return uint64_t{a}; }),
                       {value});
}

Value exactly(Decoder& decoder, Value value, Type to, Type from, Rounding rounding) {
  value = from.is_float() ? convert_float(decoder, value, f64, from)
                          : widen_integer(decoder, value, from);
  const char kind = !from.is_float() ? from.kind : from.wide() ? 'f' : 'w';
  const Conversion conversion{to.kind, static_cast<uint8_t>(to.bits), kind, rounding};
  return decoder.apply({convert_exactly, to.wide()}, {value}, std::bit_cast<uint32_t>(conversion));
}

template <class T>
Operation integral(Rounding rounding) {
  switch (rounding) {
    case Rounding::zero: return lanewise([](T a) { return std::trunc(a); });
    case Rounding::down: return lanewise([](T a) { return std::floor(a); });
    case Rounding::up: return lanewise([](T a) { return std::ceil(a); });
    default: return lanewise([](T a) { return std::rint(a); });
  }
}

Value from_integer(Decoder& decoder, Value value, Type to, Type from, Rounding rounding) {
  value = decoder.extended(value, from);
  if (!to.is_float()) {
    if (decoder.take("sat")) return exactly(decoder, value, to, from, rounding);
    if (to.wide()) return widen_integer(decoder, value, from);
    if (from.wide()) {
      value = decoder.apply(lanewise([](uint64_t a) { return static_cast<uint32_t>(a); }), {value});
    }
    return decoder.extended(value, to);
  }
  if (to != f32 || rounding != Rounding::nearest_even) {
    return exactly(decoder, value, to, from, rounding);
  }
  if (from.bits < 32 || from == Type{'s', 32}) {
    return decoder.apply(lanewise([](int32_t a) { return static_cast<float>(a); }), {value});
  }
  if (from == Type{'u', 64}) return exactly(decoder, value, to, from, rounding);
  return decoder.apply(lanewise([](int64_t a) { return static_cast<float>(a); }),
                       {widen_integer(decoder, value, from)});
}

Value to_integer(Decoder& decoder, Value value, Type to, Type from, Rounding rounding) {
  decoder.take("sat");
  if (to != Type{'s', 32} || from != f32) return exactly(decoder, value, to, from, rounding);
  if (rounding != Rounding::zero) value = decoder.apply(integral<float>(rounding), {value});
  return decoder.apply(lanewise([](float a) {
                         const float bounded = a >= 0x1p31F || a != a ? 0 : std::max(a, -0x1p31F);
                         return a >= 0x1p31F ? 0x7fffffff : static_cast<int32_t>(bounded);
                       }),
                       {value});
}

}  // namespace

Value convert_float(Decoder& decoder, Value value, Type to, Type from, Rounding rounding) {
  if (to == from) return value;
  if (from.bits == 16) {
    value = decoder.apply(from.kind == 'f' ? lanewise([](uint32_t a) { return from_float16(a); })
                                           : lanewise([](uint32_t a) { return from_bfloat16(a); }),
                          {value});
    return convert_float(decoder, value, to, f32, rounding);
  }
  Operation operation;
  if (to == f64) {
    operation = lanewise([](float a) { return double{a}; });
  } else if (to.kind == 't' && from == f32 && rounding == Rounding::nearest_away) {
    operation = lanewise([](uint32_t a) {
      return ((a & 0x7fffffff) > 0x7f800000 ? 0x7fffffff : a + 0x1000) & ~0x1fffU;
    });
  } else if (rounding == Rounding::nearest_even && to == f32) {
    operation = lanewise([](double a) { return static_cast<float>(a); });
  } else if (rounding == Rounding::nearest_even && from == f32 && to.bits == 16) {
    operation = to.kind == 'f' ? lanewise([](float a) { return to_float16(a); })
                               : lanewise([](float a) { return to_bfloat16(a); });
  } else {
    return exactly(decoder, value, to, from, rounding);
  }
  return decoder.apply(operation, {value});
}

bool decode_conversion(Decoder& decoder) {
  if (decoder.name() != "cvt") return false;
  const Type target = decoder.take_type(), from = decoder.take_type();
  const Type to{target.kind, target.bits};
  const int to_whole = decoder.take_any({"rni", "rzi", "rmi", "rpi"});
  const int to_format = decoder.take_any({"rn", "rz", "rm", "rp", "rna"});
  const auto rounding = static_cast<Rounding>(std::max({to_whole, to_format, 0}));
  const bool flushes = decoder.take("ftz");
  const bool saturates = to.is_float() && from.is_float() && decoder.take("sat");
  const bool rectifies = to.bits == 16 && from == f32 && decoder.take("relu");
  if (from.pair) decoder.refuse();
  const auto convert = [&](size_t index) {
    Value value = decoder.source(index, from);
    if (!from.is_float()) return from_integer(decoder, value, to, from, rounding);
    if (flushes && from == f32) value = flush_subnormal(decoder, value, from);
    if (!to.is_float()) return to_integer(decoder, value, to, from, rounding);
    const Type working = from.wide() ? f64 : f32;
    value = convert_float(decoder, value, working, from);
    if (to_whole >= 0) {
      value = decoder.apply(from.wide() ? integral<double>(rounding) : integral<float>(rounding),
                            {value});
    }
    if (saturates) value = saturate(decoder, value, working);
    if (rectifies) value = decoder.apply(lanewise([](float a) { return a <= 0 ? 0 : a; }), {value});
    value = convert_float(decoder, value, to, working, rounding);
    return flushes && to == f32 ? flush_subnormal(decoder, value, to) : value;
  };
  const Value first = convert(1);
  decoder.assign(target.pair ? pack_halves(decoder, convert(2), first) : first, target);
  return true;
}

}  // namespace ptx

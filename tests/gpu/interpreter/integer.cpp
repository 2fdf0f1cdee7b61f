// Integer and logical instructions, and moves. Narrow operands are extended to 32 bits first.
#include <algorithm>
#include <limits>

#include "lanewise.h"

namespace ptx {
namespace {

// Operations whose low bits depend neither on the sign nor on higher bits.
template <class T>
Operation wrapping(std::string_view name) {
  if (name == "add") return lanewise([](T a, T b) { return a + b; });
  if (name == "sub") return lanewise([](T a, T b) { return a - b; });
  if (name == "mul") return lanewise([](T a, T b) { return a * b; });
  if (name == "mad") return lanewise([](T a, T b, T c) { return a * b + c; });
  if (name == "and") return lanewise([](T a, T b) { return a & b; });
  if (name == "or") return lanewise([](T a, T b) { return a | b; });
  if (name == "xor") return lanewise([](T a, T b) { return a ^ b; });
  if (name == "not") return lanewise([](T a) { return ~a; });
  if (name == "neg") return lanewise([](T a) { return -a; });
  if (name == "selp") return lanewise([](T a, T b, uint32_t p) { return p ? a : b; });
  if (name == "shl") {
    return lanewise([](T a, uint32_t n) { return n < 8 * sizeof(T) ? a << n : T{0}; });
  }
  return {};
}

template <class T>
Operation ordered(std::string_view name) {
  using Unsigned = std::make_unsigned_t<T>;
  constexpr uint32_t bits = 8 * sizeof(T);
  constexpr bool is_signed = std::is_signed_v<T>;
  using Twice = std::conditional_t<bits == 32, std::conditional_t<is_signed, int64_t, uint64_t>,
                                   std::conditional_t<is_signed, __int128_t, __uint128_t>>;
  if (name == "min") return lanewise([](T a, T b) { return a < b ? a : b; });
  if (name == "max") return lanewise([](T a, T b) { return a > b ? a : b; });
  if (name == "lt") return lanewise([](T a, T b) { return a < b; });
  if (name == "le") return lanewise([](T a, T b) { return a <= b; });
  if (name == "hi") return lanewise([](T a, T b) { return static_cast<T>(Twice{a} * b >> bits); });
  if (name == "shr") {
    return lanewise([](T a, uint32_t n) -> T {
      return is_signed || n < bits ? a >> (n < bits ? n : bits - 1) : 0;
    });
  }
  // PTX leaves division by zero to the machine. All ones is unlikely to pass for a right answer.
  if (name == "div") {
    return lanewise([](T a, T b) -> T {
      return b == 0 ? ~T{0} : is_signed && b == ~T{0} ? -static_cast<Unsigned>(a) : a / b;
    });
  }
  if (name == "rem") {
    return lanewise([](T a, T b) -> T {
      return b == 0 ? ~T{0} : is_signed && b == ~T{0} ? 0 : a % b;
    });
  }
  if (name == "bfe") {
    return lanewise([](T a, uint32_t start, uint32_t length) -> T {
      start &= 0xff, length &= 0xff;
      if (length == 0) return 0;
      const uint32_t kept = start < bits ? std::min(length, bits - start) : 0;
      const Unsigned mask = kept == bits ? ~Unsigned{0} : (Unsigned{1} << kept) - 1;
      const bool negative = is_signed && (a >> std::min(start + length - 1, bits - 1) & 1);
      return (static_cast<Unsigned>(a) >> start % bits & mask) | (negative ? ~mask : 0);
    });
  }
  if constexpr (is_signed) {
    if (name == "abs")
      return lanewise([](T a) -> T { return a < 0 ? -static_cast<Unsigned>(a) : a; });
  } else {
    if (name == "eq") return lanewise([](T a, T b) { return a == b; });
    if (name == "ne") return lanewise([](T a, T b) { return a != b; });
    if (name == "popc") return lanewise([](T a) { return std::popcount(a); });
    if (name == "clz") return lanewise([](T a) { return std::countl_zero(a); });
    if (name == "brev") {
      return lanewise([](T a) {
        T reversed = 0;
        for (; a; a &= a - 1) reversed |= T{1} << (bits - 1 - std::countr_zero(a));
        return reversed;
      });
    }
    if (name == "bfi") {
      return lanewise([](T field, T into, uint32_t start, uint32_t length) {
        start &= 0xff, length &= 0xff;
        if (start >= bits) return into;
        const T mask = (length >= bits ? ~T{0} : (T{1} << length) - 1) << start;
        return (into & ~mask) | (field << start & mask);
      });
    }
  }
  return {};
}

Operation wrapping(std::string_view name, bool wide) {
  return wide ? wrapping<uint64_t>(name) : wrapping<uint32_t>(name);
}

Operation ordered(std::string_view name, Type type) {
  if (type.kind == 's') return type.wide() ? ordered<int64_t>(name) : ordered<int32_t>(name);
  return type.wide() ? ordered<uint64_t>(name) : ordered<uint32_t>(name);
}

Value extended_source(Decoder& decoder, size_t index, Type type) {
  return decoder.extended(decoder.source(index, type), type);
}

void decode_move(Decoder& decoder, Type type) {
  const bool packs = decoder.operand(1).parts.size() > 1;
  const std::vector<Operand>& parts = decoder.operand(packs ? 1 : 0).parts;
  if (parts.size() < 2) return decoder.assign(decoder.source(1, type), type);
  const Type part{'b', type.bits / static_cast<int>(parts.size())};
  const Operation narrow = lanewise([](uint64_t a) { return static_cast<uint32_t>(a); });
  if (!packs) {
    const Value whole = decoder.source(1, type);
    for (size_t i = 0; i < parts.size(); ++i) {
      Value value = whole;
      if (i > 0)
        value = decoder.apply(ordered("shr", type), {value, decoder.constant(i * part.bits)});
      decoder.assign(parts[i], type.wide() ? decoder.apply(narrow, {value}) : value, part);
    }
    return;
  }
  if (type.bits == 32 && parts.size() == 2) {
    const Value low = decoder.source(parts[0], part), high = decoder.source(parts[1], part);
    return decoder.assign(pack_halves(decoder, low, high), type);
  }
  const Operation append =
      lanewise([](uint64_t high, uint32_t low, uint32_t bits) { return high << bits | low; });
  Value whole = decoder.constant(0, true);
  for (size_t i = parts.size(); i-- > 0;) {
    const Value low = decoder.extended(decoder.source(parts[i], part), part);
    whole = decoder.apply(append, {whole, low, decoder.constant(part.bits)});
  }
  decoder.assign(type.wide() ? whole : decoder.apply(narrow, {whole}), type);
}

void decode_product(Decoder& decoder, Type type) {
  enum { low, high, wide };
  const int half = decoder.take_any({"lo", "hi", "wide"});
  const bool adds = decoder.name() == "mad";
  if (half < 0 || (half == wide && type.wide())) decoder.refuse();
  if (half == low) {
    const Value a = decoder.source(1, type), b = decoder.source(2, type);
    const Operation operation = wrapping(decoder.name(), type.wide());
    return decoder.assign(adds ? decoder.apply(operation, {a, b, decoder.source(3, type)})
                               : decoder.apply(operation, {a, b}),
                          type);
  }
  const Value a = extended_source(decoder, 1, type), b = extended_source(decoder, 2, type);
  Value product;
  if (type.bits == 16) {
    product = decoder.apply(wrapping("mul", false), {a, b});
    if (half == high)
      product = decoder.apply(ordered("shr", type), {product, decoder.constant(16)});
  } else if (half == high) {
    product = decoder.apply(ordered("hi", type), {a, b});
  } else {
    product = decoder.apply(type.kind == 's'
                                ? lanewise([](int32_t x, int32_t y) { return int64_t{x} * y; })
                                : lanewise([](uint32_t x, uint32_t y) { return uint64_t{x} * y; }),
                            {a, b});
  }
  if (half == wide) type.bits *= 2;
  if (adds)
    product = decoder.apply(wrapping("add", type.wide()), {product, decoder.source(3, type)});
  decoder.assign(product, type);
}

void decode_comparison(Decoder& decoder, Type type) {
  const int test = decoder.take_any({"lt", "le", "gt", "ge", "lo", "ls", "hi", "hs", "eq", "ne"});
  if (test < 0) decoder.refuse();
  Value a = extended_source(decoder, 1, type), b = extended_source(decoder, 2, type);
  if (test >= 4) type.kind = 'u';
  if (test & 2) std::swap(a, b);
  const char* name = test == 8 ? "eq" : test == 9 ? "ne" : test & 1 ? "le" : "lt";
  assign_comparison(decoder, decoder.apply(ordered(name, type), {a, b}));
}

template <class T>
void decode_with_carry(Decoder& decoder, Type type, bool reads, bool sets) {
  const bool adds = decoder.name().starts_with("add");
  if (!adds && !decoder.name().starts_with("sub")) decoder.refuse();
  const Value a = decoder.source(1, type), b = decoder.source(2, type);
  const Value carry = reads ? decoder.carry() : decoder.constant(0);
  const Value result =
      decoder.apply(adds ? lanewise([](T x, T y, uint32_t c) { return x + y + c; })
                         : lanewise([](T x, T y, uint32_t c) { return x - y - c; }),
                    {a, b, carry});
  if (sets) {
    // A sum has wrapped if it is below its first operand, and a difference if it is above.
    const Operation wrapped =
        lanewise([](T x, T y, uint32_t c) -> uint32_t { return c ? x <= y : x < y; });
    decoder.emit(wrapped.handler, {decoder.carry()}, {adds ? result : a, adds ? a : result, carry});
  }
  decoder.assign(result, type);
}

Operation funnel_shift(Decoder& decoder) {
  const int direction = decoder.take_any({"l", "r"});
  if (direction < 0) return {};
  return direction == 0 ? lanewise([](uint32_t low, uint32_t high, uint32_t n) -> uint32_t {
    return (uint64_t{high} << 32 | low) << n % 64 >> 32;
  })
                        : lanewise([](uint32_t low, uint32_t high, uint32_t n) -> uint32_t {
                            return (uint64_t{high} << 32 | low) >> n % 64;
                          });
}

uint32_t permute(uint32_t a, uint32_t b, uint32_t selectors) {
  const uint64_t bytes = uint64_t{b} << 32 | a;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const uint32_t byte = bytes >> (8 * (selectors & 7)) & 0xff;
    result |= (selectors & 8 ? (byte >> 7) * 0xff : byte) << (8 * i);
  }
  return result;
}

uint32_t look_up(uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
  uint32_t result = 0;
  for (int row = 0; row < 8; ++row) {
    result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

// The result of an instruction that is one operation.
Value simple(Decoder& decoder, Type type) {
  const std::string_view name = decoder.name();
  const auto source = [&](size_t index) { return decoder.source(index, type); };
  const auto word = [&](size_t index) { return decoder.source(index, b32); };
  const auto whole = [&](size_t index) { return extended_source(decoder, index, type); };
  if (const Operation operation = wrapping(name, type.wide()); operation.handler) {
    if (name == "not" || name == "neg") return decoder.apply(operation, {source(1)});
    if (name == "shl") return decoder.apply(operation, {source(1), word(2)});
    if (name != "selp") return decoder.apply(operation, {source(1), source(2)});
    return decoder.apply(operation, {source(1), source(2), decoder.source(3, predicate)});
  }
  if (name == "prmt") {
    return decoder.apply(
        lanewise([](uint32_t a, uint32_t b, uint32_t c) { return permute(a, b, c); }),
        {word(1), word(2), word(3)});
  }
  if (name == "lop3") {
    return decoder.apply(lanewise([](uint32_t a, uint32_t b, uint32_t c, uint32_t t) {
                           return look_up(a, b, c, t);
                         }),
                         {word(1), word(2), word(3), word(4)});
  }
  if (name == "shf") {
    const int mode = decoder.take_any({"wrap", "clamp"});
    if (mode < 0) decoder.refuse();
    const Value amount =
        mode == 0 ? decoder.apply(wrapping("and", false), {word(3), decoder.constant(31)})
                  : decoder.apply(ordered("min", b32), {word(3), decoder.constant(32)});
    return decoder.apply(funnel_shift(decoder), {word(1), word(2), amount});
  }
  const Operation operation = ordered(name, type);
  if (name == "shr") return decoder.apply(operation, {whole(1), word(2)});
  if (name == "bfe") return decoder.apply(operation, {whole(1), word(2), word(3)});
  if (name == "bfi") return decoder.apply(operation, {whole(1), whole(2), word(3), word(4)});
  if (name == "abs" || name == "popc" || name == "clz" || name == "brev") {
    return decoder.apply(operation, {whole(1)});
  }
  if (name != "min" && name != "max" && name != "div" && name != "rem") decoder.refuse();
  return decoder.apply(operation, {whole(1), whole(2)});
}

}  // namespace

Value pack_halves(Decoder& decoder, Value low, Value high) {
  return decoder.apply(lanewise([](uint32_t a, uint32_t b) { return (a & 0xffff) | b << 16; }),
                       {low, high});
}

void assign_comparison(Decoder& decoder, Value comparison) {
  const int logic = decoder.take_any({"and", "or", "xor"});
  const auto combined = [&](Value value) {
    if (logic < 0) return value;
    const Operation operation = wrapping(logic == 0 ? "and" : logic == 1 ? "or" : "xor", false);
    return decoder.apply(operation, {value, decoder.source(3, predicate)});
  };
  if (decoder.operand(0).kind != Operand::list) {
    return decoder.assign(combined(comparison), predicate);
  }
  const Operand* targets = decoder.elements(0, 2);
  const Value first = combined(comparison);
  decoder.assign(targets[1], combined(decoder.apply(wrapping("not", false), {comparison})),
                 predicate);
  decoder.assign(targets[0], first, predicate);
}

bool decode_integer(Decoder& decoder) {
  const std::string_view name = decoder.name();
  const Type type = decoder.take_type();
  if (type.is_float() && name != "mov" && name != "selp") decoder.refuse();
  const bool reads_carry = name == "addc" || name == "subc", sets_carry = decoder.take("cc");
  if (reads_carry || sets_carry) {
    (type.wide() ? decode_with_carry<uint64_t>
                 : decode_with_carry<uint32_t>)(decoder, type, reads_carry, sets_carry);
  } else if (name == "mov") {
    decode_move(decoder, type);
  } else if (name == "mul" || name == "mad") {
    decode_product(decoder, type);
  } else if (name == "setp") {
    decode_comparison(decoder, type);
  } else {
    decoder.assign(simple(decoder, type), type);
  }
  return true;
}

}  // namespace ptx

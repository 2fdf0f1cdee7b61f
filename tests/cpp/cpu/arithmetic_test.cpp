#include <random>

#include "base/checked.h"
#include "elements.h"
#include "harness.h"

namespace vitrify::cpu {
namespace {

using namespace harness;

constexpr int widest = 16;

/// Every element of a narrow dtype. For a wide one its edges, the ties of rounding to 16 bits with
/// their neighbours, and random bits.
Elements samples(DType dtype) {
  Elements elements(dtype);
  if (size_in_bytes(dtype) <= 2) {
    for (int bits = 0; bits < 1 << (8 * size_in_bytes(dtype)); ++bits) elements.push_bits(bits);
    return elements;
  }
  elements.push(Scalar::lowest(dtype));
  elements.push(Scalar::highest(dtype));
  for (const double value : {0.0, -0.0, 0.9, -1.5, 255.9, 300.0, -129.0, 65519.9, 65520.0, 0x1p-25,
                             0x3p-25, 0x1.ffcp-15, 0x1p31, -0x1p31, 0x1p40 + 3}) {
    elements.push(Scalar::real(dtype, value));
  }
  std::mt19937_64 random(1);
  while (elements.size() < 4096) {
    const uint64_t bits = random();
    const uint64_t tie =
        bits % 2 == 0 ? (bits & ~0x1fffULL) | 0x1000 : (bits & ~0xffffULL) | 0x8000;
    const double moderate =
        std::ldexp(static_cast<int32_t>(bits), static_cast<int>(bits % 60) - 57);
    const std::array kinds{bits, tie, tie + 1, tie - 1};
    if (elements.size() % 5 == 4) {
      elements.push(Scalar::real(dtype, moderate));
    } else {
      elements.push_bits(kinds.at(elements.size() % 5));
    }
  }
  return elements;
}

double round_to_half(double value, DType dtype) {
  if (!std::isfinite(value) || value == 0) return value;
  const bool is_ieee = dtype == DType::F16;
  const int last_place = std::max(std::ilogb(value), is_ieee ? -14 : -126) - (is_ieee ? 10 : 7);
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  return std::abs(rounded) < (is_ieee ? 0x1p16 : 0x1p128) ? rounded : value * infinity;
}

/// Nothing where the result is the processor's to choose.
std::optional<Scalar> converted(Scalar value, DType to) {
  if (is_half(to))
    return Scalar::real(to, round_to_half(converted(value, DType::F32)->as_real(), to));
  if (!is_float(value.dtype())) {
    return to == DType::F32 ? Scalar::real(to, static_cast<float>(value.as_integer()))
                            : Scalar::integer(to, value.as_integer());
  }
  if (!is_integer(to)) return Scalar::real(to, value.as_real());
  const bool wide = to == DType::I64 || to == DType::U8;
  if (std::abs(value.as_real()) < (wide ? 0x1p63 : 0x1p31))
    return Scalar::real(to, value.as_real());
  if (host_target().isa.architecture != Architecture::X86) return std::nullopt;
  return Scalar::integer(to, wide ? INT64_MIN : INT32_MIN);
}

VITRIFY_ON_EACH_ISA(Arithmetic);

TEST_P(Arithmetic, ConvertsBetweenAllDtypes) {
  for (const DType from : all_dtypes) {
    Elements in = samples(from);
    const auto count = static_cast<int64_t>(in.size());
    for (const DType to : all_dtypes) {
      const std::array widths{1, 2, lanes(), widest};
      Elements out(to, count * widths.size());
      compile([&](Builder& b) {
        for (int i = 0; i < std::ssize(widths); ++i) {
          b.loop(b.index(0), b.index(count), widths[i], [&](const Value& at) {
            const Value value = b.load(b.buffer(0, from, true) + at, widths[i]);
            b.store(b.buffer(1, to, false) + (at + i * count), convert(value, to));
          });
        }
      })({in.data(), out.data()});
      for (int64_t at = 0; at < count; ++at) {
        const std::optional<Scalar> expected = converted(in[at], to);
        for (int i = 0; expected && i < std::ssize(widths); ++i) {
          const Scalar actual = out[at + i * count];
          if (same(actual, *expected)) continue;
          FAIL() << name(from) << " " << in[at].to_string() << " gives " << name(to) << " "
                 << actual.to_string() << ", not " << expected->to_string() << ", in " << widths[i];
        }
      }
    }
  }
}

TEST_P(Arithmetic, ConvertsConstantsLikeVariables) {
  const std::array values{-0.0, 1.00048828125, 3e-8, 65520.0, -1e30, infinity, not_a_number};
  for (const DType to : {DType::F16, DType::BF16, DType::I32, DType::I64, DType::U8}) {
    Elements out(to, values.size());
    compile([&](Builder& b) {
      for (int i = 0; i < std::ssize(values); ++i) {
        const Value value = b.constant(Scalar::real(is_half(to) ? to : DType::F32, values[i]));
        b.store(b.buffer(0, to, false) + i, convert(value, to));
      }
    })({out.data()});
    for (size_t i = 0; i < values.size(); ++i) {
      const std::optional<Scalar> expected = converted(Scalar::real(DType::F32, values[i]), to);
      EXPECT_TRUE(!expected || same(out[i], *expected)) << name(to) << " " << values[i];
    }
  }
}

TEST_P(Arithmetic, RoundsToFloat16ByWayOfFloat32) {
  // The first rounding makes a tie, which the second breaks downwards.
  std::array<double, 4> in{};
  in.fill(1 + 0x1p-11 + 0x1p-40);
  Elements out(DType::F16, in.size());
  compile([](Builder& b) {
    const Value wide = b.load(b.buffer(0, DType::F64, true), 4);
    b.store(b.buffer(1, DType::F16, false), convert(convert(wide, DType::F32), DType::F16));
  })({in.data(), out.data()});
  EXPECT_EQ(out[3].as_real(), 1);
}

TEST_P(Arithmetic, FloorDivisionIsPythons) {
  const std::vector<int64_t> divisors{1, 2, 3, 8, 7, -1, -4, -5};
  const Runnable kernel = compile([&](Builder& b) {
    const Pointer out = b.buffer(0, DType::I64, false);
    for (int i = 0; i < std::ssize(divisors); ++i) {
      b.store(out + 2 * i, floor_div(b.size(0), divisors[i]));
      b.store(out + (2 * i + 1), floor_div(b.size(0), b.load(b.buffer(1, DType::I64, true) + i)));
    }
  });
  std::vector<int64_t> dynamic = divisors;
  for (const int64_t a : {INT64_MIN + 1, -9L, -8L, -7L, -1L, 0L, 1L, 20L, 21L, INT64_MAX}) {
    std::vector<int64_t> out(2 * divisors.size());
    kernel({out.data(), dynamic.data()}, {a});
    for (size_t i = 0; i < out.size(); ++i) {
      EXPECT_EQ(out[i], checked::floor_div(a, divisors[i / 2])) << a << " // " << divisors[i / 2];
    }
  }
}

TEST_P(Arithmetic, FusesOnlyWhereAsked) {
  std::array data{1 + 0x1p-12F, -1 - 0x1p-11F};
  compile([](Builder& b) {
    const Pointer p = b.buffer(0, DType::F32, false);
    const Value x = b.load(p);
    const Value y = b.load(p + 1);
    b.store(p, x * x + y);
    b.store(p + 1, mul_add(x, x, y));
  })({data.data()});
  EXPECT_EQ(data[0], 0);
  EXPECT_EQ(data[1], GetParam().has_fma ? 0x1p-24F : 0);
}

TEST_P(Arithmetic, FoldsEveryLane) {
  for (int width = 1; width <= widest; width *= 2) {
    int64_t sum = 0;
    compile([&](Builder& b) {
      const Value powers = b.size(0) << b.iota(width);
      b.store(b.buffer(0, DType::I64, false), fold_lanes(powers, std::plus()));
    })({&sum}, {1});
    EXPECT_EQ(sum, (1 << width) - 1);
  }
}

TEST_P(Arithmetic, Transposes) {
  for (const DType dtype : {DType::Bool, DType::U8, DType::BF16, DType::F32, DType::F64}) {
    for (int size = 1; size <= widest; size *= 2) {
      Elements in(dtype);
      for (int i = 0; i < size * size; ++i) in.push_bits(dtype == DType::Bool ? i * i % 7 % 2 : i);
      Elements out(dtype, in.size());
      compile([&](Builder& b) {
        Values rows;
        for (int i = 0; i < size; ++i)
          rows.push_back(b.load(b.buffer(0, dtype, true) + i * size, size));
        rows = transpose(rows);
        for (int i = 0; i < size; ++i) b.store(b.buffer(1, dtype, false) + i * size, rows[i]);
      })({in.data(), out.data()});
      for (int i = 0; i < size * size; ++i) {
        ASSERT_EQ(out.bits(i), in.bits(i % size * size + i / size)) << name(dtype) << " " << size;
      }
    }
  }
}

}  // namespace
}  // namespace vitrify::cpu

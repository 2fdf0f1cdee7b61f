#include "codegen/math.h"

#include <gmock/gmock.h>

#include <numbers>
#include <random>

#include "codegen/inverse_math.h"
#include "elements.h"
#include "harness.h"

namespace vitrify::cpu {
namespace {

using namespace cpu::harness;
using Floats = std::vector<float>;
using Unary = codegen::Value (*)(const codegen::Value&);

constexpr int widest = 16;

Floats special_values() {
  using Limits = std::numeric_limits<float>;
  Floats values;
  for (const float value : {0.0F, Limits::denorm_min(), Limits::min(), 0x1p-24F, 0.5F, 1.0F, 2.0F,
                            2.5F, 3.0F, 0x1p20F, 0x1p23F + 1, 0x1p24F, 88.72283F, 88.72284F,
                            103.97F, Limits::max(), Limits::infinity(), Limits::quiet_NaN()}) {
    for (const float near : {std::nextafter(value, 0.0F), value, std::nextafter(value, INFINITY)}) {
      values.insert(values.end(), {near, -near});
    }
  }
  return values;
}

/// Floats evenly spaced in their bits, more of them where models live, and those nearest to the
/// multiples of pi / 2.
const Floats& sweep() {
  static const Floats all = [] {
    Floats values = special_values();
    for (int64_t bits = 0; bits < int64_t{1} << 32; bits += 20011) {
      values.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
    }
    for (int i = -100000; i < 100000; ++i) values.push_back(static_cast<float>(i * 1.0007e-4));
    for (int i = 1; i < 700000; i += 1 + i / 4000) {
      values.push_back(static_cast<float>(i * std::numbers::pi / 2));
    }
    return values;
  }();
  return all;
}

using Binary = std::function<codegen::Value(const codegen::Value&, const codegen::Value&)>;

Floats run(const Isa& isa, int lanes, const Binary& function, Floats x, Floats y) {
  const size_t count = x.size();
  Floats out(count + widest);
  x.resize(out.size());
  y.resize(out.size());
  Runnable(isa, [&](cpu::Builder& b) {
    b.loop(b.index(0), b.size(0), lanes, [&](const codegen::Value& i) {
      const auto load = [&](int slot) {
        return b.load(b.buffer(slot, DType::F32, true) + i, lanes);
      };
      b.store(b.buffer(2, DType::F32, false) + i, function(load(0), load(1)));
    });
  })({x.data(), y.data(), out.data()}, {static_cast<int64_t>(count)});
  out.resize(count);
  return out;
}

Floats run(const Isa& isa, int lanes, Unary function, const Floats& x) {
  return run(isa, lanes,
             [&](const codegen::Value& a, const codegen::Value&) { return function(a); }, x, {});
}

struct Case {
  const char* name;
  Unary function;
  double (*exact)(double);
  double ulps;
};

const std::array<Case, 18> cases{{{"exp", codegen::exp, std::exp, 3},
                                  {"expm1", codegen::expm1, std::expm1, 3},
                                  {"log", codegen::log, std::log, 2},
                                  {"log1p", codegen::log1p, std::log1p, 3},
                                  {"sin", codegen::sin, std::sin, 3},
                                  {"cos", codegen::cos, std::cos, 3},
                                  {"tan", codegen::tan, std::tan, 4},
                                  {"tanh", codegen::tanh, std::tanh, 7},
                                  {"erf", codegen::erf, std::erf, 7},
                                  {"erfc", codegen::erfc, std::erfc, 7},
                                  {"asin", codegen::asin, std::asin, 4},
                                  {"acos", codegen::acos, std::acos, 4},
                                  {"atan", codegen::atan, std::atan, 4},
                                  {"sinh", codegen::sinh, std::sinh, 7},
                                  {"cosh", codegen::cosh, std::cosh, 7},
                                  {"asinh", codegen::asinh, std::asinh, 4},
                                  {"acosh", codegen::acosh, std::acosh, 4},
                                  {"atanh", codegen::atanh, std::atanh, 4}}};

VITRIFY_ON_EACH_ISA(Math);

TEST_P(Math, IsWithinAFewUlpsOfTheCLibraryInDouble) {
  const Floats& x = sweep();
  for (const Case& test : cases) {
    const Floats actual = run(GetParam(), lanes(), test.function, x);
    for (size_t i = 0; i < x.size(); ++i) {
      if (ulp_error(actual[i], test.exact(x[i])) <= test.ulps) continue;
      FAIL() << test.name << "(" << x[i] << ") is " << actual[i] << ", not " << test.exact(x[i]);
    }
  }
}

TEST_P(Math, GivesTheSameBitsInAnyNumberOfLanes) {
  Floats x;
  std::ranges::sample(sweep(), std::back_inserter(x), 5000, std::mt19937(1));
  std::ranges::shuffle(x, std::mt19937(2));
  for (const Case& test : cases) {
    EXPECT_THAT(run(GetParam(), widest, test.function, x),
                testing::Pointwise(testing::Truly([](const auto& pair) {
                                     return ulp_error(std::get<0>(pair), std::get<1>(pair)) == 0;
                                   }),
                                   run(GetParam(), 1, test.function, x)))
        << test.name;
  }
}

TEST_P(Math, IsExactWhereModelsRelyOnIt) {
  for (const Unary function : {Unary{codegen::exp}, Unary{codegen::exp_of_nonpositive}}) {
    EXPECT_EQ(run(GetParam(), lanes(), function, {0, -0.0F, -INFINITY, -1e4}),
              (Floats{1, 1, 0, 0}));
  }
  EXPECT_EQ(run(GetParam(), lanes(), codegen::cos, {0}), Floats{1});
  for (const Unary function : {Unary{codegen::tanh}, Unary{codegen::erf}}) {
    EXPECT_EQ(run(GetParam(), lanes(), function, {9.1, -20, 1e30, -INFINITY}),
              (Floats{1, -1, 1, -1}));
    EXPECT_TRUE(std::ranges::none_of(run(GetParam(), lanes(), function, sweep()),
                                     [](float y) { return std::abs(y) > 1; }));
  }
  EXPECT_EQ(run(GetParam(), lanes(), codegen::pow, {3, -5, 10, 49, 2, 7}, {2, 3, 7, 0.5, -149, 1}),
            (Floats{9, -125, 1e7, 7, 0x1p-149, 7}));
}

TEST_P(Math, ExpOfNonpositiveMayOnlyFlushDenormals) {
  Floats x = sweep();
  std::erase_if(x, [](float value) { return value > 0; });
  const Floats actual = run(GetParam(), lanes(), codegen::exp_of_nonpositive, x);
  for (size_t i = 0; i < x.size(); ++i) {
    const double exact = std::exp(double{x[i]});
    const bool flushed = actual[i] == 0 && exact < std::numeric_limits<float>::min();
    ASSERT_TRUE(flushed || ulp_error(actual[i], exact) <= 3) << x[i];
  }
}

TEST_P(Math, PowIsAlmostCorrectlyRounded) {
  Floats x;
  Floats y;
  for (const float base : special_values()) {
    for (const float exponent : special_values()) {
      x.push_back(base);
      y.push_back(exponent);
    }
  }
  // Exponents that spread the results over the whole range of float32, and past it.
  std::mt19937 random(1);
  std::uniform_real_distribution<double> log2_of_result(-155, 130);
  for (size_t i = 0; i < sweep().size(); i += 3) {
    x.push_back(sweep()[i]);
    const double exponent = log2_of_result(random) / std::log2(std::abs(x.back()));
    y.push_back(static_cast<float>(i % 2 == 0 ? exponent : std::round(exponent)));
  }
  const Floats actual = run(GetParam(), lanes(), codegen::pow, x, y);
  for (size_t i = 0; i < x.size(); ++i) {
    ASSERT_LE(ulp_error(actual[i], std::pow(double{x[i]}, double{y[i]})), 0.6)
        << x[i] << " ** " << y[i] << " is " << actual[i];
  }
}

TEST(MathAssembly, HotFunctionsAreStraightVectorCode) {
  for (const Isa& isa : known_isas()) {
    for (const Unary function :
         {Unary{codegen::exp}, Unary{codegen::tanh}, Unary{codegen::erf}, Unary{codegen::log}}) {
      const std::string text = build(isa, [&](cpu::Builder& b) {
                                 const codegen::Pointer p = b.buffer(0, DType::F32, false);
                                 b.store(p, function(b.load(p, b.target().loop_lanes())));
                               }).assembly();
      EXPECT_THAT(text, testing::Not(testing::ContainsRegex("\t(callq|bl|j[a-z]+|b\\.[a-z]+)\t")));
      EXPECT_THAT(text, testing::Not(testing::ContainsRegex("(mul|add|add[0-9]+)ss\t|\tfmadd\t")));
      EXPECT_EQ(occurrences(text, "vfmadd") + occurrences(text, "fmla") > 0, isa.has_fma);
    }
  }
}

}  // namespace
}  // namespace vitrify::cpu

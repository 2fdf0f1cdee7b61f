#include <gmock/gmock.h>

#include "base/error.h"
#include "harness.h"

namespace vitrify::cpu {
namespace {

using namespace harness;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

VITRIFY_ON_EACH_ISA(Control);

TEST_P(Control, PassesEveryArgument) {
  const Runnable kernel = compile([](Builder& b) {
    b.store(b.buffer(1, DType::I64, false) + b.task(), b.size(1));
    b.store(b.scratch(DType::I64, 8), b.load(b.buffer(0, DType::I64, true)));
  });
  int64_t in = 7;
  std::array<int64_t, 3> out{};
  std::array<int64_t, 2> scratch{};
  kernel({&in, out.data()}, {5, 6}, 2, scratch.data());
  EXPECT_THAT(out, ElementsAre(0, 0, 6));
  EXPECT_THAT(scratch, ElementsAre(0, 7));
}

TEST_P(Control, LoopsCarryValuesForAnyNumberOfTrips) {
  const auto sum_by_threes = [](Builder& b, const Value& end) {
    const Values last =
        b.loop(b.index(2), end, 3, {b.index(100), b.index(0)},
               [](const Value& i, const Values& v) { return Values{v[0] + i, v[1] + 1}; });
    b.store(b.buffer(0, DType::I64, false), last[0]);
    b.store(b.buffer(0, DType::I64, false) + 1, last[1]);
  };
  const Runnable dynamic = compile([&](Builder& b) { sum_by_threes(b, b.size(0)); });
  for (const int64_t end : {-1, 2, 3, 5, 6, 12}) {
    std::array<int64_t, 2> expected{100, 0};
    for (int64_t i = 2; i < end; i += 3) expected = {expected[0] + i, expected[1] + 1};
    std::array<int64_t, 2> out{};
    dynamic({out.data()}, {end});
    EXPECT_EQ(out, expected) << end;
    out = {};
    compile([&](Builder& b) { sum_by_threes(b, b.index(end)); })({out.data()});
    EXPECT_EQ(out, expected) << end;
  }
}

TEST_P(Control, NestsBranchesInLoops) {
  const Runnable kernel = compile([](Builder& b) {
    b.loop(b.index(0), b.index(3), 1, [&](const Value& i) {
      const Values picked = b.branch(
          equal(i, 1), [&] { return Values{b.size(0)}; }, [&] { return Values{b.iota(2) + i}; });
      b.when(i < b.size(1), [&] { b.store(b.buffer(0, DType::I64, false) + i * 2, picked[0]); });
    });
  });
  std::array<int64_t, 6> out{};
  kernel({out.data()}, {9, 2});
  EXPECT_THAT(out, ElementsAre(0, 1, 9, 9, 0, 0));
}

TEST_P(Control, RaisesOnlyWhenSomeLaneSaysSo) {
  const Runnable kernel = compile([](Builder& b) {
    b.raise_if(equal(b.iota(8), b.size(0)), Fault::IndexRange);
    b.raise_if(b.size(1) > 0, Fault::DivisionByZero);
  });
  EXPECT_EQ(kernel({}, {8, 0}), 0U);
  EXPECT_EQ(kernel({}, {7, 0}), 1U);
  EXPECT_EQ(kernel({}, {0, 1}), 3U);
}

TEST_P(Control, LargeLocalsKeepTheirContents) {
  constexpr int64_t count = 20000;
  const Runnable kernel = compile([&](Builder& b) {
    const Pointer squares = b.local(DType::I64, count);
    b.loop(b.index(0), b.index(count), 1, [&](const Value& i) { b.store(squares + i, i * i); });
    b.store(b.buffer(0, DType::I64, false), b.load(squares + b.size(0)));
  });
  int64_t out = 0;
  kernel({&out}, {count - 1});
  EXPECT_EQ(out, (count - 1) * (count - 1));
}

TEST(Builder, FoldsWhatIsKnown) {
  Builder b(host_target());
  const Value n = b.size(0);
  EXPECT_EQ((b.index(6) * 7 - 2).constant(), 40);
  EXPECT_EQ(floor_div(b.index(-7), 3).constant(), -3);
  EXPECT_EQ(min(b.index(3), 8).constant(), 3);
  EXPECT_EQ(abs(b.index(-3)).constant(), 3);
  EXPECT_EQ(any(b.iota(4) > 2).constant(), 1);
  EXPECT_EQ(convert(b.index(-1), DType::U8).constant(), 255);
  EXPECT_EQ((n * 0).constant(), 0);
  EXPECT_EQ((0 + n * 1 - 0).raw, n.raw);
  EXPECT_EQ(b.size(0).raw, n.raw);
  EXPECT_EQ(n.constant(), std::nullopt);
  EXPECT_EQ(sqrt(b.constant(Scalar::real(DType::F32, 4), 8)).uniform_constant(),
            Scalar::real(DType::F32, 2));
  EXPECT_EQ(b.iota(4).uniform_constant(), std::nullopt);
}

TEST(Builder, EmitsNoControlFlowThatIsDecided) {
  const Module module = build(host_target().isa, [](Builder& b) {
    b.loop(b.index(0), b.index(0), 1, [](const Value&) { FAIL(); });
    b.loop(b.index(4), b.index(8), 4, [](const Value& i) { EXPECT_EQ(i.constant(), 4); });
    b.when(b.index(1) < 0, [] { FAIL(); });
  });
  EXPECT_THAT(module.llvm_ir(), Not(HasSubstr("br i1")));
}

TEST(Builder, ThrowsOnMisuse) {
  Builder b(host_target());
  const Value real = b.load(b.buffer(0, DType::F32, true), 4);
  EXPECT_THROW(real + b.size(0), Error);
  EXPECT_THROW(real + b.load(b.buffer(0, DType::F32, true), 8), Error);
  EXPECT_THROW(real & real, Error);
  EXPECT_THROW(b.size(0) * 0.5, Error);
  EXPECT_THROW(convert(real, DType::F16) + 1, Error);
  EXPECT_THROW(b.store(b.buffer(0, DType::F32, true), real), Error);
  EXPECT_THROW(b.store(b.buffer(1, DType::I32, false), real), Error);
  EXPECT_THROW(b.load(b.buffer(0, DType::F32, true), 4, b.index(5)), Error);
  EXPECT_THROW(codegen::call_libm("system", {real}), Error);
}

TEST(Builder, RefusesAValueThatEscapesItsLoop) {
  Builder b(host_target());
  Value escaped;
  b.loop(b.index(0), b.size(0), 1, [&](const Value& i) { escaped = i; });
  b.store(b.buffer(0, DType::I64, false), escaped);
  EXPECT_THAT([&] { b.finish(); }, testing::ThrowsMessage<Error>(HasSubstr("malformed")));
}

}  // namespace
}  // namespace vitrify::cpu

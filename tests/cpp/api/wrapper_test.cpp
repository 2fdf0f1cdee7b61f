#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <thread>
#include <vitrify/vitrify.hpp>

#include "programs.h"

namespace vitrify {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr int thread_count = 6;
constexpr int rounds = 100;

/// The bytes are gone by the time of the calls.
Program load(std::string bytes) {
  Program program = Program::load_bytes(bytes.data(), bytes.size());
  std::ranges::fill(bytes, 'x');
  return program;
}

std::vector<float> elements(const Tensor& tensor) {
  return {tensor.data<float>(), tensor.data<float>() + tensor.size()};
}

auto throws(vitrify_code code, const char* words) {
  return testing::Throws<Error>(AllOf(testing::Property(&Error::code, code),
                                      testing::Property(&Error::what, HasSubstr(words))));
}

template <typename Work>
void on_many_threads(const Work& work) {
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < thread_count; ++thread) threads.emplace_back(work, thread);
}

TEST(Wrapper, DescribesAProgram) {
  const Program program = load(programs::linear());
  ASSERT_EQ(program.inputs().size(), 1);
  const Port& x = program.inputs()[0];
  EXPECT_EQ(x.name, "x");
  EXPECT_EQ(x.dtype, VITRIFY_FLOAT32);
  EXPECT_THAT(x.dimensions, ElementsAre("batch", "2"));
  EXPECT_THAT(x.min_shape, ElementsAre(1, 2));
  EXPECT_THAT(x.opt_shape, ElementsAre(4, 2));
  EXPECT_THAT(x.max_shape, ElementsAre(64, 2));
  EXPECT_FALSE(x.is_written);
  ASSERT_EQ(program.outputs().size(), 2);
  EXPECT_EQ(program.outputs()[1].name, "total");
  EXPECT_THAT(program.outputs()[1].dimensions, ElementsAre());
}

TEST(Wrapper, OutputsOutliveTheirProgram) {
  const std::array<float, 2> x{1, 2};
  const std::vector<Tensor> outputs = load(programs::linear()).run({{x.data(), {1, 2}}});
  EXPECT_THAT(outputs[0].shape(), ElementsAre(1, 3));
  EXPECT_THAT(elements(outputs[0]), ElementsAre(19, 32, 45));
  EXPECT_THAT(elements(outputs[1]), ElementsAre(96));
}

TEST(Wrapper, WritesToAnInputUnlessItIsConst) {
  const Program program = load(programs::divide_in_place());
  std::array<int64_t, 2> a{12, 20};
  const std::array<int64_t, 2> b{3, 4};
  program.run({{a.data(), {2}}, {b.data(), {2}}});
  EXPECT_THAT(a, ElementsAre(4, 5));
  const auto swapped = [&] { program.run({{b.data(), {2}}, {a.data(), {2}}}); };
  EXPECT_THAT(swapped, throws(VITRIFY_INVALID_ARGUMENT, "'a', whose elements are const"));
}

TEST(Wrapper, FaultsInTheDataHaveTheirOwnCodes) {
  std::array<int64_t, 2> a{3, 1};
  std::array<int64_t, 2> b{2, 0};
  const Program table = load(programs::look_up());
  const auto look_up = [&] { table.run({{a.data(), {1}}}); };
  EXPECT_THAT(look_up, throws(VITRIFY_INDEX_OUT_OF_RANGE, "index"));
  EXPECT_THAT(elements(table.run({{b.data(), {1}}})[0]), ElementsAre(9));
  const auto divide = [&] {
    load(programs::divide_in_place()).run({{a.data(), {2}}, {b.data(), {2}}});
  };
  EXPECT_THAT(divide, throws(VITRIFY_DIVISION_BY_ZERO, "ero"));
}

TEST(Wrapper, TensorsRefuseMisuse) {
  const float one = 1;
  const Tensor tensor(&one, {});
  EXPECT_EQ(*tensor.data<const float>(), 1);
  EXPECT_THROW(tensor.data<float>(), Error);
  EXPECT_THROW(tensor.data<const int32_t>(), Error);
  EXPECT_THROW(Tensor(&one, {1, 1}, {4}), Error);
  EXPECT_THROW(Tensor::allocate(0, {1}), Error);
  EXPECT_THROW(Tensor::allocate(VITRIFY_INT8, {0, -1}), Error);
  EXPECT_THROW(Tensor::allocate(VITRIFY_INT64, {INT64_MAX / 4}), Error);
  EXPECT_EQ(Tensor::allocate(VITRIFY_INT8, {INT64_MAX, INT64_MAX, 0}).size(), 0);
}

TEST(Wrapper, AnEntrySharesStateAndASessionHasItsOwn) {
  const int64_t one = 1;
  const auto count = [&](const Program& each) {
    return *each.run({{&one, {}}})[0].data<int64_t>();
  };
  const Program program = load(programs::counter());
  EXPECT_THAT(program.entries(), ElementsAre("forward"));
  EXPECT_EQ(count(program), 101);
  EXPECT_EQ(count(program.entry("forward")), 102);
  const Program orphan = load(programs::counter()).session();
  EXPECT_EQ(count(orphan), 101);
  EXPECT_EQ(count(program.session()), 101);
  EXPECT_EQ(count(program), 103);
  EXPECT_THAT([&] { program.entry("backward"); }, throws(VITRIFY_INVALID_ARGUMENT, "forward"));
  EXPECT_THAT([&] { program.tokenize({"a"}); }, throws(VITRIFY_INVALID_ARGUMENT, "no text"));
}

TEST(Threads, EachGetsItsOwnAnswers) {
  const Program shared = load(programs::linear());
  on_many_threads([&](int thread) {
    const Program own = load(programs::linear());
    for (int round = 0; round < rounds; ++round) {
      const int64_t batch = 1 + (7 * round + thread) % 64;
      std::vector<float> x(2 * batch);
      std::iota(x.begin(), x.end(), static_cast<float>(1000 * thread + round));
      std::vector<float> expected;
      for (size_t i = 0; i < x.size(); i += 2) {
        for (const float k : {1.f, 2.f, 3.f}) {
          expected.push_back(x[i] * k + x[i + 1] * (k + 3) + 10 * k);
        }
      }
      const Program& program = round % 10 == 0 ? own : shared;
      ASSERT_EQ(elements(program.run({{x.data(), {batch, 2}}}, {.threads = thread % 3})[0]),
                expected);
    }
  });
}

TEST(Threads, ARunSeesAllOfARefitOrNone) {
  Program program = load(programs::linear());
  const auto refit = [&](float value) {
    const float opposite = -2 * value;
    program.refit({{"weight", {&value, {2, 3}, {0, 0}}}, {"bias", {&opposite, {3}, {0}}}});
  };
  refit(0);
  const std::array<float, 4> x{1, 1, 1, 2};
  on_many_threads([&](int thread) {
    for (int round = 1; round <= rounds; ++round) {
      if (thread < 2) refit(static_cast<float>(round));
      ASSERT_THAT(elements(program.run({{x.data(), {1, 2}}})[0]), ElementsAre(0, 0, 0));
    }
  });
  EXPECT_THAT(elements(program.run({{&x[2], {1, 2}}})[0]), testing::Each(rounds));
}

TEST(Threads, CallsWithStateTakeTurns) {
  Program program = load(programs::counter());
  const int64_t one = 1;
  const auto count = [&] { return *program.run({{&one, {}}})[0].data<int64_t>(); };
  std::vector<int64_t> seen(thread_count * rounds);
  on_many_threads([&](int thread) { std::generate_n(&seen[thread * rounds], rounds, count); });
  std::ranges::sort(seen);
  std::vector<int64_t> expected(seen.size());
  std::iota(expected.begin(), expected.end(), 101);
  EXPECT_EQ(seen, expected);

  program.reset_state();
  EXPECT_EQ(count(), 101);
}

}  // namespace
}  // namespace vitrify

// The quick form of `make fuzz`: the same mutations in each run, with no guidance.

#include <gtest/gtest.h>

#include <map>

#include "../cpp/graph/sketch.h"
#include "../cpp/no_cache.h"
#include "file/operations.h"
#include "program.h"
#include "seeds.h"
#include "subjects.h"

namespace vitrify::fuzz {
namespace {

class Fuzz : public testing::TestWithParam<Subject> {};

INSTANTIATE_TEST_SUITE_P(, Fuzz, testing::ValuesIn(subjects().begin(), subjects().end()),
                         [](const auto& test) { return std::string(test.param.name); });

TEST_P(Fuzz, NoMutationBreaksAPromise) {
  const Subject& subject = GetParam();
  const bool is_program = subject.name == "program";
  const int attempts = is_program ? 200 : 1000;
  std::vector<std::string> pool = subject.seeds();
  std::map<Outcome, int> counts;
  Random random;  // NOLINT(cert-msc*): the same inputs each time
  for (int attempt = 0; attempt < attempts; ++attempt) {
    const std::string input = subject.mutate(pool[random() % pool.size()], random);
    Outcome outcome = Outcome::Refused;
    EXPECT_NO_THROW(outcome = subject.attempt(input)) << testing::PrintToString(input);
    ++counts[outcome];
    if (outcome != Outcome::Refused) pool.push_back(input);
  }
  // Mutations that never got in, or were never refused, would show little.
  EXPECT_GT(counts[Outcome::Refused], attempts / 20);
  EXPECT_GT(counts[is_program ? Outcome::Ran : Outcome::Read], attempts / 20);
}

TEST(Programs, ACallThatFailsAfterUpdatingItsStateIsNoFinding) {
  Sketch g;
  const Extent n = g.symbol(1, 1);
  const Value counts = g.input({3}, DType::I64);
  g.input({n});
  // The indices are 0 and 3 / n, so the first call, at the typical size, counts one and raises.
  const Value indices = g.times(g.add(op::Iota{2}), g.add(op::Size{floor_div(3, n)}));
  const Value ones = build::broadcast(g, g.integer(1), {2});
  const Value updated =
      build::scatter(g, counts, {op::Gather::indexed}, {ones, indices}, ElementOp::Add);
  g.add_update(updated, 0);
  g.output(g.sum(updated, {0}));
  const std::string text = program_text(
      {.entries =
           {{.graph = g, .symbols = {"s0"}, .inputs = {"counts", "x"}, .outputs = {"total"}}},
       .tensors = {{"counts", {}}}});
  EXPECT_EQ(exercise(text, /*choice=*/1), Outcome::Ran);
}

TEST(Seeds, OneMeasuresASizeAndRuns) {
  const std::string seed = program_seeds().front();
  EXPECT_NE(seed.find(R"("measured":["s1"])"), std::string::npos);
  EXPECT_EQ(exercise(seed, /*choice=*/1), Outcome::Ran);
}

TEST(Seeds, HoldEveryOperation) {
  std::string all;
  for (const std::string& seed : program_seeds()) all += seed;
  for (const Operation& operation : file::saved_operations()) {
    const std::string member = R"("op":")" + std::string(file::saved_name(operation)) + '"';
    EXPECT_NE(all.find(member), std::string::npos) << member;
  }
}

}  // namespace
}  // namespace vitrify::fuzz

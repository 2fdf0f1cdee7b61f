// Steps that run with no barrier between them, and small products that get more tasks.

#include <gmock/gmock.h>

#include "../graph/sketch.h"
#include "cpu/schedule/schedule.h"
#include "cpu/select/algorithms.h"
#include "passes/hoist.h"
#include "trial.h"

namespace vitrify {
namespace {

using testing::ElementsAre;

class Phases : public testing::TestWithParam<NamedTarget> {
 protected:
  cpu::Plan plan() const {
    const cpu::Target& target = GetParam().target;
    return cpu::make_plan(passes::hoist(cpu::choose_algorithms(g, target)).graph, target);
  }

  /// For each step, whether it joins the last. Also checks the answers.
  std::vector<bool> joins() const {
    EXPECT_TRUE(Trial(g, {}).passes(*compile(g, GetParam().target).program));
    std::vector<bool> found;
    for (const cpu::Step& step : plan().steps) found.push_back(step.joins_previous);
    return found;
  }

  Sketch g;
};

INSTANTIATE_TEST_SUITE_P(, Phases, testing::ValuesIn(float_targets()),
                         [](const auto& test) { return test.param.name; });

TEST_P(Phases, BordersAreFilledBesideTheInteriorAndReadAfterIt) {
  const Value inner = g.linear(g.input({40, 30}), 50);
  g.output(g.linear(build::pad(g, inner, {1, 2}, {1, 2}, Scalar::real(DType::F32, 3)), 20));
  EXPECT_THAT(joins(), ElementsAre(false, true, true, false));
}

TEST_P(Phases, TemporariesOfOnePhaseShareNoMemory) {
  const Value first = g.linear(g.input({300, 64}), 200);
  const Value second = g.linear(g.input({200, 64}), 300);
  g.output(g.linear(first, 70));
  g.output(g.linear(g.linear(second, 210), 90));
  const std::vector<bool> found = joins();
  EXPECT_EQ(found.size(), 5);
  EXPECT_THAT(found, testing::Contains(true).Times(2));
}

TEST_P(Phases, AScatterWaitsForWhatItReplaces) {
  const Value whole = g.tanh(g.input({40, 30}));
  g.output(build::update_slice(g, whole, g.input({5, 30}), 0, 3, 1));
  EXPECT_THAT(joins(), ElementsAre(false, false));
}

TEST_P(Phases, AProductOfFewRowsAndColumnsHasATaskForMostCores) {
  g.output(g.linear(g.input({98, 200}), 192));
  EXPECT_THAT(joins(), ElementsAre(false));
  EXPECT_GE(plan().steps[0].kernel().task_count().evaluate({}), 48);
}

TEST_P(Phases, SizesThatWereTracedSmallSuitLargeOnesToo) {
  const Extent length = g.symbol(2);
  g.output(g.linear(g.input({length, 512}), 1024));
  g.output(g.tanh(g.permute(g.input({length, 3, 64}), {1, 0, 2})));
  const cpu::Plan planned = plan();
  EXPECT_GE(planned.steps[0].kernel().loop(cpu::role::tiles).chunk, 8);
  EXPECT_GE(planned.steps[1].kernel().task_count().evaluate(Integers{8000}), cpu::wanted_tasks);
}

}  // namespace
}  // namespace vitrify

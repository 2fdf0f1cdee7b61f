// Reductions that ride in the kernel that makes their runs. Small hosts have too few tasks to make
// them longer, so those cases are large.

#include <gmock/gmock.h>

#include "../graph/sketch.h"
#include "plan/algorithms.h"
#include "plan/hoist.h"
#include "plan/schedule.h"
#include "trial.h"

namespace vitrify {
namespace {

using plan::Skeleton;
using testing::Each;
using testing::ElementsAre;

class Riders : public testing::TestWithParam<NamedTarget> {
 protected:
  /// [rows, columns] as [rows, runs, run].
  Value runs(Value x, int64_t run) { return build::cut(g, x, g.rank(x) - 1, run); }

  /// Gives each run over its peak. The peaks are an output, with the rows last.
  Value scale_runs(Value x, int64_t run) {
    const Value cut = runs(x, run);
    const Value peaks = build::reduce(g, ElementOp::Max, g.map(ElementOp::Abs, {cut}), {g.rank(x)});
    g.output(build::move_axis(g, peaks, 0, g.rank(x)));
    return g.map(ElementOp::Div, {cut, g.plus(peaks, g.constant(1))});
  }

  plan::Plan plan() const {
    const Target& target = GetParam().target;
    return plan::make_plan(plan::hoist(plan::choose_algorithms(g, target)).graph, target);
  }

  /// How many each step has.
  std::vector<size_t> riders() const {
    std::vector<size_t> counts;
    for (const plan::Step& step : plan().steps) counts.push_back(step.kernel.riders.size());
    return counts;
  }

  void check(const std::vector<Integers>& sizes = {{}}) const {
    const Compiled compiled = compile(g, GetParam().target);
    for (const Integers& each : sizes) EXPECT_TRUE(Trial(g, each).passes(*compiled.program));
  }

  Sketch g;
};

INSTANTIATE_TEST_SUITE_P(, Riders, testing::ValuesIn(float_targets()),
                         [](const auto& test) { return test.param.name; });

TEST_P(Riders, GroupsOfARowRideInItsNorm) {
  const Value rows = g.softmax(g.input({g.symbol(3, 1), g.symbol(50), 288}), 2);
  g.output(rows);
  g.output(scale_runs(rows, 96));
  EXPECT_THAT(riders(), ElementsAre(1));
  check({{3, 50}, {1, 1}, {2, 0}, {2, 37}});
}

TEST_P(Riders, WholeRowsRideInAProductWhoseTasksHaveEveryPanel) {
  g.output(g.softmax(g.linear(g.input({g.symbol(400), 24}), 72), 1));
  EXPECT_THAT(riders(), ElementsAre(1));
  check({{400}, {1}, {13}, {0}});
}

TEST_P(Riders, ATaskOfAProductGrowsToWholeRuns) {
  constexpr int64_t run = 96;
  g.output(scale_runs(g.tanh(g.linear(g.input({g.symbol(30, 1), 40}), 151 * run)), run));
  ASSERT_THAT(riders(), ElementsAre(1));
  const Target& target = GetParam().target;
  for (const plan::Kernel& kernel :
       plan::schedules_to_try(plan().steps[0].kernel, target, g.hints())) {
    EXPECT_EQ(kernel.loop(plan::Role::Panels).chunk * target.panel_width(DType::F32) % run, 0);
  }
  check({{7}});
}

TEST_P(Riders, ATaskOfAMapGrowsToWholeRuns) {
  const Value x = g.tanh(g.input({7000 * 96}));
  g.output(x);
  g.output(scale_runs(x, 96));
  EXPECT_THAT(riders(), ElementsAre(1));
  check();
}

TEST_P(Riders, OneReadsWhatAnotherHasStored) {
  const Value rows = g.softmax(g.input({9, 256}), 1);
  g.output(rows);
  const Value scaled = scale_runs(rows, 128);
  g.output(scaled);
  const auto half = [&](int64_t start) { return build::slice(g, scaled, 2, start, 64); };
  g.output(g.sum(g.times(half(0), half(64)), {2}));
  EXPECT_THAT(riders(), ElementsAre(2));
  check();
}

TEST_P(Riders, NoneReadsARunOfAnotherTask) {
  const Value y = g.linear(g.input({400, 24}), 64);
  const auto rows = [&](int64_t first) { return build::slice(g, y, 0, first, 399); };
  g.output(g.sum(g.times(rows(0), rows(1)), {1}));
  const Value z = g.linear(g.input({400, 24}), 64);
  g.output(g.sum(g.times(z, build::slice(g, z, 0, 0, 1)), {1}));
  EXPECT_THAT(riders(), Each(0));
  check();
}

TEST_P(Riders, NoneReadsWhatAnotherKernelPutsBetweenTheRuns) {
  const Value x = g.input({400, 24});
  g.output(g.softmax(build::concat(g, {g.linear(x, 64), g.tanh(g.input({400, 64}))}, 1), 1));
  EXPECT_THAT(riders(), Each(0));
  check();
}

TEST_P(Riders, AProductOfFewRowsKeepsItsTasks) {
  g.output(g.softmax(g.linear(g.input({12, 512}), 1024), 1));
  EXPECT_THAT(riders(), ElementsAre(0, 0));
  EXPECT_EQ(plan().steps[0].kernel.skeleton, Skeleton::Tile);
}

}  // namespace
}  // namespace vitrify

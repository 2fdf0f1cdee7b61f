// Reductions that are fused consumers of the kernel that makes their runs. Small producers have too
// few tasks to make them longer, so those cases are large.

#include <gmock/gmock.h>

#include "../graph/sketch.h"
#include "cpu/schedule/schedule.h"
#include "cpu/select/algorithms.h"
#include "passes/hoist.h"
#include "trial.h"

namespace vitrify {
namespace {

using cpu::KernelTemplate;
using testing::Each;
using testing::ElementsAre;

class FusedConsumers : public testing::TestWithParam<NamedTarget> {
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

  cpu::Plan plan() const {
    const cpu::Target& target = GetParam().target;
    return cpu::make_plan(passes::hoist(cpu::choose_algorithms(g, target)).graph, target);
  }

  /// How many each step has.
  std::vector<size_t> consumers() const {
    std::vector<size_t> counts;
    for (const cpu::Step& step : plan().steps) {
      const auto follows = [](const cpu::ScheduledKernel& each) {
        return each.stage.consumed >= 0;
      };
      counts.push_back(std::ranges::count_if(step.kernel().stages, follows));
    }
    return counts;
  }

  void check(const std::vector<Integers>& sizes = {{}}) const {
    const Compiled compiled = compile(g, GetParam().target);
    for (const Integers& each : sizes) EXPECT_TRUE(Trial(g, each).passes(*compiled.program));
  }

  Sketch g;
};

INSTANTIATE_TEST_SUITE_P(, FusedConsumers, testing::ValuesIn(float_targets()),
                         [](const auto& test) { return test.param.name; });

TEST_P(FusedConsumers, GroupsOfARowRideInItsNorm) {
  const Value rows = g.softmax(g.input({g.symbol(3, 1), g.symbol(50), 288}), 2);
  g.output(rows);
  g.output(scale_runs(rows, 96));
  EXPECT_THAT(consumers(), ElementsAre(1));
  check({{3, 50}, {1, 1}, {2, 0}, {2, 37}});
}

TEST_P(FusedConsumers, WholeRowsRideInAProductWhoseTasksHaveEveryPanel) {
  g.output(g.softmax(g.linear(g.input({g.symbol(400), 24}), 72), 1));
  EXPECT_THAT(consumers(), ElementsAre(1));
  check({{400}, {1}, {13}, {0}});
}

TEST_P(FusedConsumers, ATaskOfAProductGrowsToWholeRuns) {
  constexpr int64_t run = 96;
  g.output(scale_runs(g.tanh(g.linear(g.input({g.symbol(30, 1), 40}), 151 * run)), run));
  ASSERT_THAT(consumers(), ElementsAre(1));
  const cpu::Target& target = GetParam().target;
  for (const cpu::ScheduledKernel& kernel :
       cpu::schedules_to_try(plan().steps[0].kernel(), target, g.hints())) {
    EXPECT_EQ(kernel.loop(cpu::role::panels).chunk * target.panel_width(DType::F32) % run, 0);
  }
  check({{7}});
}

TEST_P(FusedConsumers, ATaskOfAMapGrowsToWholeRuns) {
  const Value x = g.tanh(g.input({7000 * 96}));
  g.output(x);
  g.output(scale_runs(x, 96));
  EXPECT_THAT(consumers(), ElementsAre(1));
  check();
}

TEST_P(FusedConsumers, OneReadsWhatAnotherHasStored) {
  const Value rows = g.softmax(g.input({9, 256}), 1);
  g.output(rows);
  const Value scaled = scale_runs(rows, 128);
  g.output(scaled);
  const auto half = [&](int64_t start) { return build::slice(g, scaled, 2, start, 64); };
  g.output(g.sum(g.times(half(0), half(64)), {2}));
  EXPECT_THAT(consumers(), ElementsAre(2));
  check();
}

TEST_P(FusedConsumers, NoneReadsARunOfAnotherTask) {
  const Value y = g.linear(g.input({400, 24}), 64);
  const auto rows = [&](int64_t first) { return build::slice(g, y, 0, first, 399); };
  g.output(g.sum(g.times(rows(0), rows(1)), {1}));
  const Value z = g.linear(g.input({400, 24}), 64);
  g.output(g.sum(g.times(z, build::slice(g, z, 0, 0, 1)), {1}));
  EXPECT_THAT(consumers(), Each(0));
  check();
}

TEST_P(FusedConsumers, NoneReadsWhatAnotherKernelPutsBetweenTheRuns) {
  const Value x = g.input({400, 24});
  g.output(g.softmax(build::concat(g, {g.linear(x, 64), g.tanh(g.input({400, 64}))}, 1), 1));
  EXPECT_THAT(consumers(), Each(0));
  check();
}

TEST_P(FusedConsumers, AProductOfFewRowsKeepsItsTasks) {
  g.output(g.softmax(g.linear(g.input({12, 512}), 1024), 1));
  EXPECT_THAT(consumers(), ElementsAre(0, 0));
  EXPECT_EQ(plan().steps[0].kernel().kernel_template(), KernelTemplate::Product);
}

}  // namespace
}  // namespace vitrify

// Steps that run line by line within one task. The L2 cache is made small, so that small tensors
// outgrow it.

#include <gmock/gmock.h>

#include <random>

#include "../graph/sketch.h"
#include "cpu/schedule/schedule.h"
#include "cpu/select/algorithms.h"
#include "passes/hoist.h"
#include "trial.h"

namespace vitrify {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class Stages : public testing::TestWithParam<NamedTarget> {
 protected:
  Stages() { target.l2_bytes = 64 << 10; }

  Value images(const Extent& count, int64_t height, int64_t width) {
    return build::move_axis(g, g.input({count, height, width, 4}), 3, 1);
  }
  Value pointwise(Value x, int64_t channels) { return g.relu(g.convolve(x, {channels})); }
  Value depthwise(Value x, int64_t taps, int64_t stride, int64_t padding, int64_t dilation = 1) {
    const int64_t channels = g.shape(x)[1].constant_term();
    return g.relu(g.convolve(x, {channels, taps, stride, padding, dilation, channels}));
  }
  void output(Value x) { g.output(build::move_axis(g, x, 1, 3)); }

  /// How many tensors each kernel of stages keeps in scratch memory.
  std::vector<size_t> line_buffers() const {
    std::vector<size_t> counts;
    const Graph chosen = passes::hoist(cpu::choose_algorithms(g, target)).graph;
    for (const cpu::Step& step : cpu::make_plan(chosen, target).steps) {
      if (step.kernel().kernel_template() == cpu::KernelTemplate::Stages)
        counts.push_back(step.kernel().line_buffers.size());
    }
    return counts;
  }

  void check(const std::vector<Integers>& sizes = {{}}) const {
    const Compiled compiled = compile(g, target, {.disabled_passes = {"winograd"}});
    for (const Integers& each : sizes) EXPECT_TRUE(Trial(g, each).passes(*compiled.program));
  }

  Sketch g;
  cpu::Target target = GetParam().target;
};

INSTANTIATE_TEST_SUITE_P(, Stages, testing::ValuesIn(float_targets()),
                         [](const auto& test) { return test.param.name; });

TEST_P(Stages, AnInvertedResidualNeedsNoArena) {
  const Value x = images(1, 37, 29);
  output(g.plus(g.convolve(depthwise(pointwise(x, 19), 3, 1, 1), {4}), x));
  EXPECT_THAT(line_buffers(), ElementsAre(2));
  EXPECT_EQ(compile(g, target).report.arena_bytes, 0);
  check();
}

TEST_P(Stages, AStridedWindowOnAnyNumberOfImages) {
  output(pointwise(depthwise(pointwise(images(g.symbol(5), 33, 49), 8), 5, 2, 2), 5));
  EXPECT_THAT(line_buffers(), ElementsAre(2));
  check({{1}, {3}, {0}});
}

TEST_P(Stages, PoolingAfterAConvolution) {
  const Value x = pointwise(images(1, 66, 30), 16);
  const Value pairs = g.reshape(x, {1, 16, 33, 2, 30});
  output(g.reshape(build::reduce(g, ElementOp::Max, pairs, {3}), {1, 16, 33, 30}));
  EXPECT_THAT(line_buffers(), ElementsAre(1));
  check();
}

TEST_P(Stages, APerceptronsTwoProducts) {
  g.output(g.linear(g.tanh(g.linear(g.input({1600, 8}), 40)), 8));
  EXPECT_THAT(line_buffers(), ElementsAre(1));
  check();
}

TEST_P(Stages, NoneHidesATensorThatOthersRead) {
  const Value wide = pointwise(images(1, 37, 29), 19);
  output(pointwise(wide, 4));
  output(g.convolve(wide, {4, 1, 2}));
  const Value rows = g.linear(g.input({1600, 8}), 40);
  g.output(g.linear(g.transpose(rows), 8));
  EXPECT_THAT(line_buffers(), IsEmpty());
  check();
}

TEST_P(Stages, RandomChains) {
  std::minstd_rand random;  // NOLINT(cert-msc*): the same chains each time
  const auto draw = [&](int64_t least, int64_t most) {
    return std::uniform_int_distribution(least, most)(random);
  };
  size_t fused = 0;
  for (int trial = 0; trial < 8; ++trial) {
    g = {};
    Value x = pointwise(images(draw(1, 2), draw(66, 72), draw(26, 32)), draw(7, 9));
    for (int layer = 0; layer < 3; ++layer) {
      const int64_t stride = layer == 2 ? draw(1, 3) : 1;
      const int64_t kind = draw(0, 3);
      if (kind == 0) x = g.tanh(g.convolve(x, {8, draw(1, 3), stride, draw(0, 1)}));
      if (kind == 1)
        x = build::concat(
            g,
            {pointwise(x, 4), pointwise(images(g.shape(x)[0], g.shape(x)[2].constant_term(),
                                               g.shape(x)[3].constant_term()),
                                        5)},
            1);
      if (kind >= 2) x = depthwise(x, draw(2, 3), stride, draw(0, 2), draw(1, 2));
    }
    output(x);
    SCOPED_TRACE(to_string(g));
    fused += line_buffers().size();
    check();
  }
  EXPECT_GE(fused, 6);
}

}  // namespace
}  // namespace vitrify

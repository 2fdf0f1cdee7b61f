// Scatters, updates of inputs, sorts and control flow: what the random graphs cannot pin.

#include <gmock/gmock.h>

#include <array>
#include <cmath>

#include "../graph/sketch.h"
#include "base/error.h"
#include "cpu/device/device.h"
#include "trial.h"

namespace vitrify {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int indexed = op::Gather::indexed;

Compiled checked(const Graph& graph, const Trial::Edit& edit = {}) {
  Compiled compiled = compile(graph, cpu::host_target());
  EXPECT_TRUE(Trial(graph, graph.hints(), edit).passes(*compiled.program));
  return compiled;
}

/// Writes one row of each matrix of `cache`, where an index says.
Value append(Sketch& g, Value cache) {
  Shape shape = g.shape(cache);
  shape[1] = 1;
  const Value position = build::broadcast(g, g.input({}, DType::I64), shape);
  return build::scatter(g, cache, {0, indexed, 2}, {g.input(shape), position});
}

TEST(Updates, ACacheIsWrittenWhereItLies) {
  Sketch g;
  const Value updated = append(g, g.input({4, 50, 24}));
  g.add_update(updated, 0);
  g.output(g.sum(updated, {1}));
  const CompileReport report = checked(g).report;
  EXPECT_EQ(report.steps, 2);
  EXPECT_EQ(report.arena_bytes, 0);
}

TEST(Updates, SoIsOneLayerOfAStackedCache) {
  Sketch g;
  const Value stack = g.input({3, 4, 50, 24});
  const Value layer = g.reshape(build::slice(g, stack, 0, 1, 1), {4, 50, 24});
  g.add_update(build::update_slice(g, stack, g.reshape(append(g, layer), {1, 4, 50, 24}), 0, 1), 0);
  const CompileReport report = checked(g).report;
  EXPECT_EQ(report.steps, 1);
  EXPECT_EQ(report.arena_bytes, 0);
}

TEST(Updates, ALaterReaderStillSeesTheOldElements) {
  Sketch g;
  const Value cache = g.input({4, 50, 24});
  const Value updated = append(g, cache);
  g.add_update(updated, 0);
  g.output(g.times(updated, cache));
  EXPECT_GT(checked(g).report.arena_bytes, 0);
}

TEST(Updates, ASlidingWindowSetsAsideOnlyWhatMoves) {
  Sketch g;
  const Value cache = g.input({50, 16});
  const Value moved = build::update_slice(g, cache, build::slice(g, cache, 0, 0, 4), 0, 1);
  g.add_update(build::update_slice(g, moved, build::slice(g, moved, 0, 7, 2), 0, 7), 0);
  const CompileReport report = checked(g).report;
  EXPECT_EQ(report.steps, 2);
  EXPECT_EQ(report.arena_bytes, 4 * 16 * 4);
}

TEST(Updates, AChainOfAssignmentsCopiesNothing) {
  Sketch g;
  Value whole = build::full(g, {20, 100}, Scalar::real(DType::F32, 0));
  for (int row = 0; row < 10; ++row)
    whole = build::update_slice(g, whole, g.input({1, 100}), 0, 2 * row);
  g.output(whole);
  const CompileReport report = checked(g).report;
  EXPECT_EQ(report.steps, 11);
  EXPECT_EQ(report.arena_bytes, 0);
}

TEST(Updates, AnIndexOutOfRangeRaisesAndWritesNothing) {
  Sketch g;
  const Value x = g.input({3});
  const Value first = build::scatter(g, x, {indexed}, {g.input({2}), g.input({2}, DType::I64)});
  g.add_update(
      build::update_slice(g, first, build::full(g, {1}, Scalar::real(DType::F32, 9)), 0, 1), 0);
  std::array<float, 3> cache{1, 2, 3};
  const std::array<float, 2> updates{7, 8};
  const std::array<int64_t, 2> indices{2, 3};
  const std::array<runtime::Argument, 3> inputs{
      {{cache.data()}, {updates.data()}, {indices.data()}}};
  const std::array<void*, 1> outputs{};
  const Compiled compiled = compile(g, cpu::host_target());
  cpu::Device device;
  EXPECT_THAT([&] { compiled.program->run(device, {{}, inputs, outputs}); },
              ThrowsMessage<Error>(HasSubstr("out of range")));
  EXPECT_THAT(cache, ElementsAre(1, 2, 7));
}

TEST(Sort, IsStableWithNanLastAndEqualZeros) {
  Sketch g;
  const Value x = g.input({8});
  for (const bool descending : {false, true}) g.output(g.add(op::Sort{0, 8, descending}, {x}));
  checked(g, [](auto& inputs) {
    inputs[0].elements = {0.0, NAN, -0.0, INFINITY, -NAN, -INFINITY, 0.0, -1};
  });
}

TEST(Control, ARecurrenceHasItsWeightsPreparedOnce) {
  Sketch g;
  const Extent steps = g.symbol(9, 1);
  const Value xs = g.input({steps, 3, 20});
  const auto step = [&](Value t, const Values& now) -> Values {
    const Value x = g.add(op::Gather{{indexed, 0, 1}}, {xs, build::broadcast(g, t, {3, 20})});
    const Value h = g.tanh(g.plus(x, g.linear(now[0], 20)));
    return {h, build::scatter(g, now[1], {indexed, 0, 1}, {h, build::broadcast(g, t, {3, 20})})};
  };
  g.output(g.repeat(g.add(op::Size{steps}), {g.input({3, 20}), xs}, {}, step)[1]);
  EXPECT_EQ(checked(g).report.prepared_weights, 1);
}

TEST(Control, TheSideThatIsNotTakenCannotRaise) {
  Sketch g;
  const Value zero = g.weight({}, DType::I64);
  const Value quotient = g.map(ElementOp::Div, {g.integer(6), zero});
  g.output(
      build::branch(g, g.map(ElementOp::Less, {g.integer(0), zero}), {}, {quotient}, {zero})[0]);
  checked(g, [](auto& inputs) { inputs[0].elements = {0}; });
}

}  // namespace
}  // namespace vitrify


#include <gmock/gmock.h>

#include <random>

#include "../graph/sketch.h"
#include "cpu/schedule/schedule.h"
#include "cpu/select/algorithms.h"
#include "passes/cut_view_chains.h"
#include "passes/hoist.h"
#include "runtime/arena.h"

namespace vitrify::cpu {
namespace {

using passes::cut_view_chains;
using passes::hoist;
using passes::Hoisted;
using passes::WeightTransform;
using runtime::ArenaLayout;
using runtime::Lifetime;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

const Target target{known_isas()[1]};

class Planning : public testing::Test {
 protected:
  /// The steps of each call, with `result` as the last output.
  Plan plan(Value result, bool fusion = true) {
    g.output(result);
    return make_plan(hoist(choose_algorithms(g, target)).graph, target, fusion);
  }

  std::vector<WeightTransform> transforms(Value result) {
    g.output(result);
    return hoist(choose_algorithms(g, target)).transforms;
  }

  Sketch g;
};

using Hoisting = Planning;
using Fusion = Planning;
using Layout = Planning;
using Arena = Planning;

std::vector<Lifetime> find_lifetimes(const Plan& plan) {
  std::vector<std::vector<int>> uses;
  for (const Step& step : plan.steps) uses.push_back(step.buffers);
  return runtime::find_lifetimes(plan.buffers, uses);
}

std::vector<KernelTemplate> templates(const Plan& plan) {
  std::vector<KernelTemplate> found;
  for (const Step& step : plan.steps) found.push_back(step.kernel().kernel_template());
  return found;
}

std::ptrdiff_t applications(const Plan& plan, ElementOp function) {
  std::ptrdiff_t total = 0;
  for (const Step& step : plan.steps) {
    total += std::ranges::count_if(step.kernel().body, [&](const Instruction& each) {
      return each.as<instruction::Apply>() && each.as<instruction::Apply>()->function == function;
    });
  }
  return total;
}

TEST_F(Hoisting, WorkOnWeightsBecomesOneRecipe) {
  const Value x = g.input({8});
  const Value a = g.weight({8});
  const Value b = g.weight({8});
  g.output(g.plus(x, g.tanh(g.times(a, b))));
  const Hoisted hoisted = hoist(g);
  ASSERT_EQ(hoisted.transforms.size(), 1U);
  EXPECT_THAT(hoisted.transforms[0].sources, ElementsAre(1, 2));
  EXPECT_EQ(count(hoisted.transforms[0].graph, "tanh"), 1);
  EXPECT_EQ(count(hoisted.graph, "tanh"), 0);
  EXPECT_EQ(hoisted.graph.inputs().size(), 4U);
}

TEST_F(Hoisting, ViewsWideningCastsAndOuterProductsStay) {
  const Value x = g.input({8, 8});
  g.output(g.plus(x, g.transpose(g.weight({8, 8}))));
  g.output(g.plus(x, g.cast(g.weight({8, 8}, DType::F16), DType::F32)));
  EXPECT_THAT(transforms(g.plus(x, g.times(g.weight({8, 1}), g.weight({1, 8})))), IsEmpty());
}

TEST_F(Hoisting, WhatDependsOnAnInputOrASizeStays) {
  const Extent length = g.symbol(4, 1, 8);
  g.output(g.tanh(g.plus(g.weight({8}), g.input({8}))));
  g.output(g.tanh(build::slice(g, g.weight({8}), 0, 0, length)));
  g.output(g.tanh(build::slice(g, g.weight({8}), 0, length - 1, 1)));
  EXPECT_THAT(transforms(g.times(g.weight({}), g.cast(g.add(op::Size{length}), DType::F32))),
              IsEmpty());
}

TEST_F(Hoisting, WeightsArePackedInTheTypeInWhichTheyAreStored) {
  const Value weights = g.cast(g.weight({8, 40}, DType::BF16), DType::F32);
  const std::vector<WeightTransform> found =
      transforms(g.matmul(g.input({g.symbol(9), 8}), weights));
  ASSERT_EQ(found.size(), 1U);
  EXPECT_EQ(result_of(found[0].graph).type.dtype, DType::BF16);
}

TEST_F(Hoisting, WeightsThatABatchSharesArePackedOnce) {
  const Value weights = build::broadcast(g, g.weight({8, 64}), {5, 8, 64});
  const std::vector<WeightTransform> found = transforms(g.matmul(g.input({5, 9, 8}), weights));
  ASSERT_EQ(found.size(), 1U);
  EXPECT_EQ(product(result_of(found[0].graph).type.shape), 8 * 64);
}

TEST_F(Fusion, AThinCorrectionRidesInItsLayer) {
  const Value x = g.input({70, 32});
  const Value correction = g.matmul(g.input({70, 8}), g.weight({8, 90}));
  EXPECT_THAT(templates(plan(g.plus(g.linear(x, 90), correction))),
              ElementsAre(KernelTemplate::Product));
}

TEST_F(Fusion, AProductDoesNotStoreTheSquaresThatANormSums) {
  const Value x = g.linear(g.input({12, 512}), 1024);
  const Plan steps = plan(g.times(x, g.sum(g.times(x, x), {1})));
  ASSERT_THAT(templates(steps), ElementsAre(KernelTemplate::Product, KernelTemplate::Loops));
  EXPECT_EQ(steps.steps[0].kernel().stores.size(), 1U);
}

TEST_F(Fusion, MapsAndViewsAreInlinedIntoTheirReader) {
  const Value x = g.tanh(g.transpose(g.relu(g.input({6, 10}))));
  const Plan fused = plan(g.plus(g.reshape(x, {60}), g.input({60})));
  EXPECT_EQ(fused.steps.size(), 1U);
  EXPECT_THAT(find_lifetimes(fused), IsEmpty());
}

TEST_F(Fusion, WithoutItEachOperationButAViewIsAStep) {
  const Value x = g.tanh(g.transpose(g.relu(g.input({6, 10}))));
  EXPECT_GE(plan(g.relu(x), /*fusion=*/false).steps.size(), 3U);
}

TEST_F(Fusion, CostlyWorkIsNotRepeatedForABroadcast) {
  const Plan fused = plan(g.plus(g.input({50, 60}), g.tanh(g.input({60}))));
  EXPECT_EQ(fused.steps.size(), 2U);
}

TEST_F(Fusion, CostlyWorkIsNotRepeatedForTwoReaders) {
  const Value x = g.tanh(g.input({60, 60}));
  EXPECT_EQ(applications(plan(g.plus(x, g.transpose(x))), ElementOp::Tanh), 1);
}

TEST_F(Fusion, ATailIsTheEpilogueOfItsProductAcrossViews) {
  const Value heads = g.permute(g.reshape(g.linear(g.input({50, 8}), 24), {50, 3, 8}), {1, 0, 2});
  const Plan fused = plan(g.plus(g.tanh(heads), g.input({3, 50, 8})));
  EXPECT_THAT(templates(fused), ElementsAre(KernelTemplate::Product));
  EXPECT_THAT(find_lifetimes(fused), IsEmpty());
}

TEST_F(Fusion, ASumOfTwoProductsRidesInTheLater) {
  const Value x = g.input({50, 8});
  const Value first = g.linear(x, 24);
  EXPECT_THAT(templates(plan(g.plus(first, g.linear(x, 24)))),
              ElementsAre(KernelTemplate::Product, KernelTemplate::Product));
}

TEST_F(Fusion, ProducersWriteStraightIntoAConcatenation) {
  const Value x = g.input({50, 8});
  const Plan fused = plan(build::concat(g, {g.linear(x, 24), g.relu(g.linear(x, 5))}, 1));
  EXPECT_THAT(templates(fused), ElementsAre(KernelTemplate::Product, KernelTemplate::Product));
  EXPECT_THAT(find_lifetimes(fused), IsEmpty());
}

TEST_F(Fusion, ThePassesOverARowShareOneKernel) {
  const Plan fused = plan(g.softmax(g.tanh(g.input({g.symbol(50), 70})), 1));
  ASSERT_EQ(fused.steps.size(), 1U);
  EXPECT_EQ(std::ranges::max(fused.steps[0].kernel().passes_before()), 2);
  EXPECT_THAT(to_string(fused), HasSubstr("keeping"));
}

TEST_F(Fusion, AnEpilogueDoesNotReduce) {
  EXPECT_THAT(to_string(plan(g.sum(g.linear(g.input({12, 512}), 1024), {1}))),
              HasSubstr("an epilogue cannot reduce"));
}

TEST_F(Fusion, AnEpilogueDoesNotReadOtherElements) {
  const Value y = g.linear(g.input({24, 8}), 24);
  const Plan fused = plan(g.plus(y, g.transpose(y)));
  EXPECT_THAT(templates(fused), ElementsAre(KernelTemplate::Product, KernelTemplate::Loops));
  EXPECT_THAT(to_string(fused), HasSubstr("other elements than the producer has in hand"));
}

TEST_F(Fusion, RowsAndColumnsDoNotShareAKernel) {
  const Plan fused = plan(g.sum(g.softmax(g.input({50, 50}), 1), {0}));
  EXPECT_EQ(fused.steps.size(), 2U);
  EXPECT_THAT(to_string(fused), HasSubstr("run over other rows"));
}

TEST_F(Fusion, ALargeMapKeepsItsThreadsBesideASumOfFewRows) {
  const Value x = g.tanh(g.input({2, 30000}));
  g.output(x);
  EXPECT_THAT(to_string(plan(g.sum(x, {1}))), HasSubstr("too few rows"));
}

TEST_F(Fusion, AKernelDoesNotGrowWithoutBound) {
  Value x = g.linear(g.input({50, 8}), 24);
  for (int i = 0; i < 500; ++i) x = g.tanh(x);
  const Plan fused = plan(x);
  EXPECT_THAT(to_string(fused), HasSubstr("kernel is full"));
  EXPECT_EQ(applications(fused, ElementOp::Tanh), 500);
  for (const Step& step : fused.steps) EXPECT_LT(step.kernel().body.size(), 200U);
}

TEST_F(Fusion, OnlyACheapWindowIsUnrolledWhole) {
  const auto copies = [&](Value terms) {
    int total = 1;
    const Plan fused = plan(g.sum(terms, {1}));
    for (const ScheduledLoop& loop : fused.steps.back().kernel().loops) total *= loop.unroll;
    return total;
  };
  const int cheap = copies(g.relu(g.input({80, 7, 64})));
  EXPECT_LT(4 * copies(g.tanh(g.tanh(g.input({80, 7, 64})))), cheap);
}

TEST_F(Fusion, AnEmptyResultTakesNoStep) {
  EXPECT_THAT(plan(g.tanh(g.linear(g.input({0, 8}), 24))).steps, IsEmpty());
}

TEST_F(Layout, ChannelsStayLastBetweenConvolutions) {
  Value x = g.convolve(g.input({2, 8, 9, 9}), {.channels = 32});
  x = g.softmax(g.convolve(g.relu(x), {.channels = 32, .taps = 2, .groups = 32}), 1);
  x = build::concat(g, {x, g.tanh(x)}, 1);
  // One copy on the way in, three layers and nothing between them. The softmax is fused into the
  // second.
  EXPECT_THAT(templates(plan(g.convolve(x, {.channels = 16}))),
              ElementsAre(KernelTemplate::Loops, KernelTemplate::Product, KernelTemplate::Loops,
                          KernelTemplate::Product));
}

TEST_F(Layout, AChannelsLastInputIsReadInPlace) {
  const Value x = g.add_input({DType::F32, {2, 8, 9, 9}}, {648, 1, 72, 8});
  EXPECT_THAT(templates(plan(g.convolve(x, {.channels = 32}))),
              ElementsAre(KernelTemplate::Product));
}

TEST_F(Layout, LoopsAreSplitUntilNoIndexDivides) {
  const Value x = g.permute(g.input({g.symbol(4, 1), 6, 10}), {0, 2, 1});
  const Plan fused = plan(g.tanh(g.reshape(x, {product(g.shape(x))})));
  ASSERT_EQ(fused.steps.size(), 1U);
  EXPECT_THAT(to_string(fused.steps[0].kernel()), testing::Not(HasSubstr("//")));
}

TEST_F(Layout, WindowsAreSplitAndJoinedWithoutACopy) {
  const Extent batch = g.symbol(2, 1);
  const Axes swap{0, 1, 3, 2, 4, 5};
  Value x = g.input({batch, 56 * 56, 96});
  for (int block = 0; block < 4; ++block) {
    const Value tiles = g.permute(g.reshape(x, {batch, 8, 7, 8, 7, 96}), swap);
    const Value windows = g.tanh(g.reshape(tiles, {batch * 64, 49, 96}));
    x = g.plus(x,
               g.reshape(g.permute(g.reshape(windows, {batch, 8, 8, 7, 7, 96}), swap), g.shape(x)));
  }
  g.output(x);
  EXPECT_EQ(count(cut_view_chains(g), "materialize"), 0);
}

TEST_F(Planning, APanelMatmulNeedsAPanelForEachOfItsColumns) {
  const Values sides{g.input({2, g.symbol(3), 4}), g.input({2, 2, 4, 16})};
  EXPECT_EQ(to_string(g.shape(g.add(operation(PanelMatmul{6, 20}), sides))), "[2, s0, 20]");
  EXPECT_THAT([&] { g.add(operation(PanelMatmul{6, 40}), sides); },
              testing::ThrowsMessage<Error>(HasSubstr("3 is not 2")));
}

TEST_F(Arena, AChainNeedsRoomForTwoOfItsValues) {
  Value x = g.input({g.symbol(10), 32});
  for (int i = 0; i < 9; ++i) x = g.linear(x, 32);
  const std::vector<Lifetime> lifetimes = find_lifetimes(plan(x));
  EXPECT_EQ(lifetimes.size(), 8U);
  for (const int64_t rows : {0, 1, 1000}) {
    EXPECT_EQ(lay_out_arena(lifetimes, Integers{rows})->bytes, 2 * rows * 32 * 4);
  }
}

TEST_F(Arena, AValueLivesUntilItsLastReader) {
  const Value skip = g.linear(g.input({10, 32}), 32);
  const Plan residual = plan(g.plus(g.linear(g.linear(skip, 32), 32), skip));
  EXPECT_THAT(find_lifetimes(residual), Contains(testing::FieldsAre(testing::_, testing::_, 0, 2)));
}

TEST_F(Arena, ABufferThatGrowsInEveryCallIsSeldomLaidOutAgain) {
  const Extent tokens = Extent::symbol(0, {1, INT32_MAX});
  const std::vector<Lifetime> lifetimes{{0, tokens * 256, 0, 1}, {1, 1000, 1, 2}};
  std::shared_ptr<const ArenaLayout> last;
  int layouts = 0;
  for (int64_t count = 1000; count < 2000; ++count) {
    const auto layout = lay_out_arena(lifetimes, Integers{count}, last);
    layouts += static_cast<int>(layout != last);
    ASSERT_GE(layout->offsets[1], layout->offsets[0] + count * 256);
    ASSERT_LE(layout->offsets[1] + 1000, layout->bytes);
    last = layout;
  }
  EXPECT_LE(layouts, 8);
  EXPECT_EQ(lay_out_arena(lifetimes, Integers{10}, last)->bytes, 10 * 256 + 1024);
}

TEST_F(Arena, BuffersThatLiveTogetherNeverOverlap) {
  std::minstd_rand random;  // NOLINT(cert-msc*): the same cases each time
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int round = 0; round < 100; ++round) {
    std::vector<Lifetime> lifetimes;
    for (int buffer = 0; buffer < 30; ++buffer) {
      const int first = below(20);
      lifetimes.push_back({buffer, below(1000), first, first + below(6)});
    }
    const ArenaLayout layout = *lay_out_arena(lifetimes, {});
    const auto end_of = [&](const Lifetime& each) {
      return layout.offsets[each.buffer] + each.bytes.constant_term();
    };
    for (const Lifetime& a : lifetimes) {
      ASSERT_EQ(layout.offsets[a.buffer] % cache_line_bytes, 0);
      ASSERT_LE(end_of(a), layout.bytes);
      for (const Lifetime& b : std::span(lifetimes).first(a.buffer)) {
        ASSERT_TRUE(a.last_step < b.first_step || b.last_step < a.first_step ||
                    end_of(a) <= layout.offsets[b.buffer] || end_of(b) <= layout.offsets[a.buffer]);
      }
    }
  }
}

}  // namespace
}  // namespace vitrify::cpu

#include <gtest/gtest.h>

#include <cmath>

#include "../graph/sketch.h"
#include "graph/analysis.h"
#include "graph/rewrite.h"
#include "graph/views.h"
#include "passes/fold_scales.h"
#include "passes/join_projections.h"
#include "passes/simplify.h"

namespace vitrify::passes {
namespace {

using Make = std::function<Value(Sketch&)>;

Sketch sketch(const Make& make) {
  Sketch g;
  g.output(make(g));
  return g;
}

bool changes(Graph (*pass)(const Graph&), const Make& make) {
  const Graph graph = prune(sketch(make));
  return to_string(pass(graph)) != to_string(graph);
}

Graph fold(const Graph& graph) { return fold_scales(graph); }

bool vanishes(const Make& make) { return result_of(simplify(sketch(make))).is<op::Input>(); }

Make with_constant(ElementOp function, double constant, DType dtype = DType::F32) {
  return [=](Sketch& g) {
    return g.map(function, {g.input({4}, dtype), build::constant(g, dtype, constant)});
  };
}

TEST(Simplify, DropsNeutralOperands) {
  EXPECT_TRUE(vanishes(with_constant(ElementOp::Mul, 1)));
  EXPECT_TRUE(vanishes(with_constant(ElementOp::Div, 1)));
  EXPECT_TRUE(vanishes(with_constant(ElementOp::Sub, 0)));
  EXPECT_TRUE(vanishes(with_constant(ElementOp::Add, 0, DType::I32)));
}

TEST(Simplify, KeepsWhatChangesTheSignOfZeroOrANaN) {
  EXPECT_FALSE(changes(simplify, with_constant(ElementOp::Add, 0)));
  EXPECT_FALSE(changes(simplify, with_constant(ElementOp::Sub, -0.0)));
  EXPECT_FALSE(changes(simplify, with_constant(ElementOp::Mul, 0)));
  EXPECT_FALSE(changes(simplify, [](Sketch& g) { return g.sum(g.input({4, 1}), {1}); }));
  EXPECT_TRUE(vanishes([](Sketch& g) { return g.sum(g.input({4, 1}, DType::I64), {1}); }));
}

TEST(Simplify, DividesByMultiplyingOnlyWhereThatIsExact) {
  EXPECT_TRUE(result_of(simplify(sketch(with_constant(ElementOp::Div, -8)))).is(ElementOp::Mul));
  EXPECT_FALSE(changes(simplify, with_constant(ElementOp::Div, 3)));
  EXPECT_FALSE(changes(simplify, with_constant(ElementOp::Div, std::ldexp(1, -140))));
  EXPECT_FALSE(changes(simplify, with_constant(ElementOp::Div, 2, DType::I32)));
}

TEST(Simplify, DropsARoundTripOnlyThroughATypeThatLosesNothing) {
  const auto trip = [](DType own, DType other) {
    return vanishes([=](Sketch& g) { return g.cast(g.cast(g.input({4}, own), other), own); });
  };
  EXPECT_TRUE(trip(DType::BF16, DType::F32));
  EXPECT_TRUE(trip(DType::I32, DType::F64));
  EXPECT_FALSE(trip(DType::F32, DType::BF16));
  EXPECT_FALSE(trip(DType::I32, DType::F32));
  EXPECT_FALSE(trip(DType::F32, DType::I64));
}

TEST(Simplify, DecidesAComparisonOfPositionsOnlyIfAllAgree) {
  const auto below = [](ElementOp function, double bound) {
    const Graph graph = simplify(sketch([=](Sketch& g) {
      return g.map(function, {g.add(op::Iota{4}, {}), build::constant(g, DType::I64, bound)});
    }));
    const std::optional<Scalar> all = uniform_value(graph, graph.outputs()[0].value);
    return all ? all->as_integer() : -1;
  };
  EXPECT_EQ(below(ElementOp::Less, 4), 1);
  EXPECT_EQ(below(ElementOp::Less, 3), -1);
  EXPECT_EQ(below(ElementOp::Less, 0), 0);
  EXPECT_EQ(below(ElementOp::LessEqual, 3), 1);
  EXPECT_EQ(below(ElementOp::LessEqual, 0), -1);
  EXPECT_EQ(below(ElementOp::LessEqual, -1), 0);
}

TEST(Simplify, MergesChainsOfViews) {
  EXPECT_TRUE(vanishes([](Sketch& g) { return g.reshape(g.reshape(g.input({6}), {2, 3}), {6}); }));
  const Graph merged = simplify(sketch(
      [](Sketch& g) { return g.permute(g.permute(g.input({2, 2, 2}), {1, 0, 2}), {0, 2, 1}); }));
  EXPECT_EQ(count(merged, "permute"), 1);
  EXPECT_EQ(result_of(merged).as<op::Permute>()->order, (Axes{1, 2, 0}));
}

TEST(Simplify, ComputesBeforeBroadcasting) {
  const Graph graph = simplify(
      sketch([](Sketch& g) { return g.tanh(build::broadcast(g, g.input({1, 5}), {9, 5})); }));
  ASSERT_TRUE(result_of(graph).is<op::Broadcast>());
  EXPECT_EQ(graph.shape(result_of(graph).operands[0]), (Shape{1, 5}));
  EXPECT_FALSE(changes(simplify, [](Sketch& g) {
    const Value column = g.input({9, 1});
    return g.plus(column, g.input({1, 5}));
  }));
}

TEST(Simplify, DropsEmptyPartsOfAConcatenation) {
  EXPECT_TRUE(
      vanishes([](Sketch& g) { return build::concat(g, {g.input({0}), g.input({3})}, 0); }));
}

/// Square in every way, so that only the axis tells channels from pixels.
Value convolution(Sketch& g) { return g.convolve(g.input({1, 4, 4, 4}), {.channels = 4}); }
Value linear(Sketch& g) { return g.linear(g.input({4, 4}), 4); }

Make scaled(const Make& layer, const Shape& factor, ElementOp function = ElementOp::Mul) {
  return [=](Sketch& g) { return g.map(function, {layer(g), g.weight(factor)}); };
}

TEST(FoldScales, FoldsABatchNormIntoItsConvolution) {
  const Shape channels{4, 1, 1};
  const Make centred = scaled(convolution, channels, ElementOp::Sub);
  const Make norm = scaled(scaled(centred, channels, ElementOp::Div), channels, ElementOp::Add);
  const Graph graph = fold_scales(sketch(norm));
  ASSERT_TRUE(result_of(graph).is<op::Convolution>());
  const PerValue<bool> frozen = find_frozen(graph);
  EXPECT_TRUE(frozen[result_of(graph).operands[1]] && frozen[result_of(graph).operands[2]]);
}

TEST(FoldScales, FoldsOnlyAlongTheChannels) {
  EXPECT_TRUE(changes(fold, scaled(linear, {4})));
  EXPECT_TRUE(changes(fold, scaled(linear, {})));
  EXPECT_FALSE(changes(fold, scaled(linear, {4, 1})));
  EXPECT_FALSE(changes(fold, scaled(linear, {4, 4})));
  EXPECT_FALSE(changes(fold, scaled(convolution, {4})));
  EXPECT_FALSE(changes(fold, scaled(convolution, {4, 1})));
}

TEST(FoldScales, RoundsSixteenBitWeightsAgainOnlyIfItMay) {
  const Make half = [](Sketch& g) {
    const auto widened = [&](Value value) { return build::cast(g, value, DType::F32); };
    const Value weights = g.add_input({DType::F16, {4, 4, 1}}, {4, 1, 1}, true);
    const Value sums = g.add(op::Convolution{{1}, {1}, {0}, {0}},
                             {widened(g.input({2, 4, 5}, DType::F16)), widened(weights)});
    return g.map(ElementOp::Mul, {widened(build::cast(g, sums, DType::F16)), g.weight({4, 1})});
  };
  EXPECT_FALSE(changes(fold, half));
  const Graph folded = fold_scales(sketch(half), /*into_halves=*/true);
  ASSERT_TRUE(result_of(folded).is<op::Convolution>());
  EXPECT_EQ(folded.dtype(folded[result_of(folded).operands[1]].operands[0]), DType::F16);
}

TEST(FoldScales, FollowsTheChannelsThroughViews) {
  const Make transposed = [](Sketch& g) { return g.transpose(linear(g)); };
  EXPECT_TRUE(changes(fold, scaled(transposed, {4, 1})));
  EXPECT_FALSE(changes(fold, scaled(transposed, {4})));
  const Make split = [](Sketch& g) { return g.reshape(linear(g), {4, 2, 2}); };
  EXPECT_TRUE(changes(fold, scaled(split, {2, 2})));
  EXPECT_FALSE(changes(fold, scaled(split, {4, 1, 1})));
}

TEST(FoldScales, LeavesALayerThatHasAnotherUser) {
  EXPECT_FALSE(changes(fold, scaled(
                                 [](Sketch& g) {
                                   const Value layer = linear(g);
                                   g.output(layer);
                                   return layer;
                                 },
                                 {4})));
  EXPECT_FALSE(changes(fold, [](Sketch& g) {
    const Value shown = g.transpose(linear(g));
    return g.plus(g.times(shown, g.constant(3)), shown);
  }));
}

TEST(FoldScales, LeavesWhatChangesBetweenCalls) {
  EXPECT_FALSE(changes(fold, [](Sketch& g) { return g.times(linear(g), g.input({4})); }));
  const Make product = [](Sketch& g) { return g.matmul(g.input({4, 4}), g.input({4, 4})); };
  EXPECT_FALSE(changes(fold, scaled(product, {4})));
}

TEST(FoldScales, LeavesALayerOnTheRightOfADifferenceOrAQuotient) {
  for (const ElementOp function : {ElementOp::Sub, ElementOp::Div}) {
    EXPECT_FALSE(
        changes(fold, [&](Sketch& g) { return g.map(function, {g.weight({4}), linear(g)}); }));
  }
}

TEST(FoldScales, LeavesInfinitiesAndNarrowWeights) {
  EXPECT_FALSE(changes(fold, [](Sketch& g) { return g.times(linear(g), g.constant(INFINITY)); }));
  const Make narrow = [](Sketch& g) {
    return g.matmul(g.input({4, 4}), g.cast(g.weight({4, 4}, DType::BF16), DType::F32));
  };
  EXPECT_FALSE(changes(fold, scaled(narrow, {4})));
}

TEST(FoldScales, LeavesAnEmptyLayer) {
  const Make empty = [](Sketch& g) {
    return g.reshape(g.matmul(g.input({3, 0, 4}), g.weight({3, 4, 4})), {0, 4});
  };
  EXPECT_FALSE(changes(fold, scaled(empty, {4})));
}

TEST(JoinProjections, GivesEachLayerItsSliceOfOneWiderLayer) {
  Sketch g;
  const Value x = g.input({g.symbol(9), 8});
  g.output(g.linear(x, 3));
  g.output(g.matmul(x, g.weight({8, 5})));
  g.output(g.linear(x, 7));
  const Graph graph = join_projections(g);
  EXPECT_EQ(count(graph, "matmul"), 1);
  EXPECT_EQ(*result_of(graph, 0).as<op::Slice>(), (op::Slice{1, 0, 3}));
  EXPECT_EQ(*result_of(graph, 1).as<op::Slice>(), (op::Slice{1, 3, 5}));
  EXPECT_EQ(*result_of(graph, 2).as<op::Slice>(), (op::Slice{1, 8, 7}));
}

TEST(JoinProjections, JoinsOnlyPlainFrozenLayersOfOneInputAndType) {
  const auto joins = [](const std::function<Value(Sketch&, Value)>& other) {
    return changes(join_projections, [&](Sketch& g) {
      const Value x = g.input({9, 8});
      g.output(g.linear(x, 8));
      return other(g, x);
    });
  };
  EXPECT_TRUE(joins([](Sketch& g, Value x) { return g.linear(x, 8); }));
  EXPECT_FALSE(joins([](Sketch& g, Value x) { return g.linear(g.tanh(x), 8); }));
  EXPECT_FALSE(joins([](Sketch& g, Value x) { return g.tanh(g.linear(x, 8)); }));
  EXPECT_FALSE(joins([](Sketch& g, Value x) { return g.matmul(x, g.input({8, 8})); }));
  EXPECT_FALSE(joins(
      [](Sketch& g, Value x) { return g.add(op::Matmul{}, {x, g.weight({8, 8}), g.input({8})}); }));
  EXPECT_FALSE(joins([](Sketch& g, Value x) {
    return g.matmul(x, g.cast(g.weight({8, 8}, DType::BF16), DType::F32));
  }));
}

}  // namespace
}  // namespace vitrify::passes

// The numbers are tested in tests/python/quantization, against PyTorch and torchao.

#include "passes/quantize.h"

#include <gtest/gtest.h>

#include "../graph/sketch.h"
#include "base/error.h"
#include "graph/encoded.h"
#include "graph/types.h"
#include "graph/views.h"
#include "passes/round_to_bfloat16.h"

namespace vitrify::passes {
namespace {

Graph quantize_all(const Graph& graph, const Choice& choice) {
  const Layers layers = find_layers(graph);
  return quantize(graph, layers, std::vector(layers.all.size(), choice));
}

TEST(FindLayers, TakesOnlyActivationsTimesFrozenFloats) {
  Sketch g;
  const Value x = g.input({5, 8});
  g.output(g.matmul(x, g.input({8, 3})));
  g.output(g.matmul(g.weight({5, 8}), g.weight({8, 3})));
  g.output(g.matmul(x, g.cast(g.weight({8, 3}, DType::I8), DType::F32)));
  g.output(g.linear(g.input({5, 8}, DType::F64), 3));
  g.output(g.linear(x, 0));
  g.output(g.convolve(g.input({1, 32, 4, 4}), {.channels = 32, .groups = 16}));
  EXPECT_TRUE(find_layers(g).all.empty());

  g.output(g.linear(x, 3));
  EXPECT_EQ(find_layers(g).all.size(), 1);
  EXPECT_TRUE(find_layers(quantize_all(g, {&scheme_named("int8wo")})).all.empty());
}

TEST(FindLayers, ACarriedValueIsNoWeightThoughItStartsAsOne) {
  Sketch g;
  const Value x = g.input({8, 8});
  const Value fixed = g.weight({8, 8});
  const auto body = [&](Value, const Values& carried) {
    return Values{g.matmul(g.matmul(x, carried[0]), fixed)};
  };
  g.output(g.repeat(g.integer(3), {g.weight({8, 8})}, {x, fixed}, body)[0]);
  const Layers layers = find_layers(g);
  ASSERT_EQ(layers.all.size(), 1);
  EXPECT_EQ(layers.all[0].source, 1);
  EXPECT_TRUE(layers.all[0].is_nested());
  EXPECT_THROW(quantize_all(g, {&scheme_named("int8sq")}), Error);
}

TEST(Quantize, EverySchemeGivesAProductOfCodes) {
  for (const Scheme& scheme : schemes()) {
    Sketch g;
    g.output(g.linear(g.input({g.symbol(5, 1), 192}), 7));
    Graph result = quantize_all(g, {&scheme});
    verify(result);
    const Values sides = result_of(result).operands;
    const Encoded weights = as_encoded(result, sides[1]).value();
    EXPECT_EQ(weights.format, scheme.weights) << scheme.name;
    EXPECT_EQ(group_along(result, weights, 0), scheme.group) << scheme.name;
    const bool are_integers =
        scheme.scales != Scheme::Scales::None && scheme.activations == Format::Int8;
    EXPECT_EQ(as_encoded(result, sides[0]).has_value(), are_integers) << scheme.name;
    EXPECT_EQ(result.inputs().size(), scheme.is_static() ? 4 : 3) << scheme.name;
  }
}

TEST(RoundToBfloat16, NarrowsBothSidesOfProductsThatCouldGain) {
  const auto narrow_sides = [](const Sketch& g) {
    Graph result = round_to_bfloat16(g);
    const Values sides = result_of(result).operands;
    return std::ranges::count_if(std::span(sides).first(2), [&](Value side) {
      return result.dtype(as_stored(result, side)) == DType::BF16;
    });
  };
  Sketch linear;
  linear.output(linear.linear(linear.input({5, 8}), 3));
  EXPECT_EQ(narrow_sides(linear), 2);

  Sketch dense;
  dense.output(dense.convolve(dense.input({1, 4, 4, 4}), {.channels = 4}));
  EXPECT_EQ(narrow_sides(dense), 2);

  Sketch depthwise;
  depthwise.output(depthwise.convolve(depthwise.input({1, 4, 4, 4}), {.channels = 4, .groups = 4}));
  EXPECT_EQ(narrow_sides(depthwise), 0);

  const Graph quantized = quantize_all(linear, {&scheme_named("int8wo")});
  EXPECT_EQ(to_string(round_to_bfloat16(quantized)), to_string(quantized));
}

}  // namespace
}  // namespace vitrify::passes

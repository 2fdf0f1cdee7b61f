#include <gmock/gmock.h>

#include <cmath>

#include "../graph/sketch.h"
#include "base/error.h"
#include "cpu/device/device.h"
#include "cpu/select/algorithms.h"
#include "cpu/select/convolution.h"
#include "trial.h"

namespace vitrify {
namespace {

using reference::Array;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Kernels : public testing::TestWithParam<NamedTarget> {
 protected:
  /// Compiles once, and compares with the reference at each of `sizes`.
  void check(const std::vector<Integers>& sizes = {{}}, const Trial::Edit& edit = {}) const {
    const Compiled compiled = compile(g, GetParam().target);
    for (const Integers& each : sizes) EXPECT_TRUE(Trial(g, each, edit).passes(*compiled.program));
  }

  Value attend(const Values& operands, bool causal = false) {
    return g.add(op::Attention{Scalar::real(g.dtype(operands[0]), 0.5), causal}, operands);
  }

  Sketch g;
};

INSTANTIATE_TEST_SUITE_P(, Kernels, testing::ValuesIn(float_targets()),
                         [](const auto& test) { return test.param.name; });

TEST_P(Kernels, MatmulAtOddSizes) {
  for (const auto& [rows, depth, columns] :
       {std::tuple(1, 1, 1), {1, 37, 131}, {7, 5, 3}, {23, 19, 67}, {517, 3, 17}}) {
    g.output(g.relu(g.linear(g.input({rows, depth}), columns)));
  }
  check();
}

TEST_P(Kernels, ALastPanelOfEachWidth) {
  const cpu::Target& target = GetParam().target;
  for (int vectors = 1; vectors < target.isa.tile_vectors; ++vectors) {
    const int columns = target.panel_width(DType::F32) + vectors * target.loop_lanes() - 1;
    g.output(g.relu(g.linear(g.input({11, 4500}), columns)));
    g.output(g.convolve(g.input({1, 32, 20, 21}), {columns, 3, 1, 1}));
  }
  ASSERT_GT(count(cpu::choose_algorithms(g, target, std::nullopt), "winograd"), 0);
  check();
}

TEST_P(Kernels, AThinCorrectionToALayer) {
  const Value x = g.input({g.symbol(70, 1), 19});
  g.output(g.plus(g.linear(x, 67), g.linear(g.linear(x, 5), 67)));
  check({{70}, {1}});
}

TEST_P(Kernels, WinogradWithFewPatchesAndWithMany) {
  const Extent side = g.symbol(13, 1);
  g.output(g.relu(g.convolve(g.input({2, 35, side, 19}), {37, 3, 1, 1})));
  g.output(g.convolve(g.input({1, 32, 91, 97}), {32, 3, 1, 0}));
  const Graph chosen = cpu::choose_algorithms(g, GetParam().target, std::nullopt);
  ASSERT_EQ(count(chosen, "winograd"), 2);
  ASSERT_EQ(count(chosen, "winograd_input"), 1);
  check({{13}, {1}, {6}});
}

TEST_P(Kernels, WinogradThatKeepsTheTaps) {
  cpu::Target target = GetParam().target;
  target.l2_bytes = 256 << 10;  // So that the channels come in several chunks.
  const Extent height = g.symbol(7, 1);
  const Value x = g.input({2, 45, height, 9});
  const Value doubled = g.reshape(
      build::broadcast(g, g.reshape(x, {2, 45, height, 1, 9, 1}), {2, 45, height, 2, 9, 2}),
      {2, 45, height * 2, 18});
  const Value weights = g.weight({70, 45, 3, 3});
  const op::Convolution convolution{{1, 1}, {1, 1}, {1, 1}, {1, 1}};
  Sketch chosen = g;
  for (int form = 0; form < std::ssize(cpu::winograd_forms()); ++form) {
    const Value input = cpu::winograd_form(form).doubles() ? doubled : x;
    g.output(g.add(convolution, {input, weights}));
    chosen.output(cpu::convolve(chosen, target, convolution, input, weights, {{form, true}}));
  }
  const Compiled compiled = compile(chosen, target);
  for (const int64_t size : {7, 1, 23}) EXPECT_TRUE(Trial(g, {size}).passes(*compiled.program));
}

TEST_P(Kernels, WinogradTakesInNearestUpsampling) {
  const Extent height = g.symbol(7, 1);
  const Value x = g.reshape(g.input({2, 35, height, 9}), {2, 35, height, 1, 9, 1});
  const Value doubled =
      g.reshape(build::broadcast(g, x, {2, 35, height, 2, 9, 2}), {2, 35, height * 2, 18});
  g.output(g.convolve(doubled, {37, 3, 1, 1}));
  const Graph chosen = cpu::choose_algorithms(g, GetParam().target, std::nullopt);
  ASSERT_THAT(to_string(chosen), HasSubstr("float32[25, "));
  g.output(g.convolve(doubled, {37, 3, 1, 0}));
  check({{7}, {2}, {5}});
}

TEST_P(Kernels, AttentionWithWholeBlocksOfKeysHidden) {
  constexpr int64_t keys = 400;
  const Value per_query = g.input({2, 19, keys});
  const Value per_key = build::broadcast(g, g.input({2, 1, keys}), {2, 19, keys});
  const Values operands{g.input({2, 19, 7}), g.input({2, keys, 7}), g.input({2, keys, 5})};
  for (const Value bias : {per_query, per_key})
    g.output(attend({operands[0], operands[1], operands[2], bias}));
  check({{}}, [](std::vector<Array>& inputs) {
    for (Array& bias : std::span(inputs).first(2)) {
      for (int64_t i = 0; i < std::ssize(bias.elements); ++i) {
        const int64_t row = i / keys;
        const bool is_seen = row != 1 && i % keys >= 110 + row && i % keys < 190 + row % 2 * 150;
        if (!is_seen) bias.elements[i] = -INFINITY;
      }
    }
    inputs[0].elements[5 * keys + 7] = NAN;
  });
}

TEST_P(Kernels, TuningKeepsTheAnswers) {
  g.output(g.relu(g.linear(g.input({g.symbol(70), 1200}), 50)));
  g.output(g.convolve(g.input({1, 24, 30, 30}), {24, 3, 1, 1}));
  g.output(attend({g.input({300, 24}), g.input({300, 24}), g.input({300, 24})}));
  const Compiled compiled = compile(g, GetParam().target, {.tuning_threads = 2});
  EXPECT_GE(compiled.report.alternatives_timed, 8);
  EXPECT_TRUE(Trial(g, {5}).passes(*compiled.program));
}

TEST_P(Kernels, MatmulOfOtherTypes) {
  g.output(g.linear(g.input({13, 9}, DType::F64), 35));
  g.output(g.matmul(g.input({7, 9}, DType::I64), g.input({9, 11}, DType::I64)));
  g.output(g.matmul(g.input({7, 9}), g.cast(g.weight({9, 21}, DType::I8), DType::F32)));
  check();
}

TEST_P(Kernels, MatmulWithBatchesAndTransposes) {
  const Value x = g.input({3, 11, 13});
  g.output(g.matmul(g.transpose(x), x));
  g.output(g.transpose(g.matmul(x, build::broadcast(g, g.input({13, 19}), {3, 13, 19}))));
  check();
}

TEST_P(Kernels, MatmulAtAnySizes) {
  const Extent rows = g.symbol(20);
  const Extent depth = g.symbol(20);
  const Extent columns = g.symbol(20);
  g.output(g.linear(g.input({rows, depth}), columns));
  std::vector<Integers> sizes{{0, 3, 3}, {3, 0, 3}, {3, 3, 0}};
  for (int64_t n = 1; n < 15; ++n) sizes.push_back({n, 15 - n, n * 5});
  check(sizes);
}

TEST_P(Kernels, MatmulWithADepthThatIsCutIntoChunks) {
  g.output(g.linear(g.input({13, 4099}), 35));
  g.output(g.linear(g.input({13, g.symbol(9000)}), 35));
  check({{4501}, {3}, {0}});
}

TEST_P(Kernels, Convolutions) {
  const Value image = g.input({2, 6, 11, 9});
  g.output(g.convolve(image, {.channels = 19}));
  g.output(g.convolve(image, {.channels = 17, .taps = 3, .padding = 1}));
  g.output(g.convolve(image, {.channels = 5, .taps = 3, .stride = 2, .padding = 2, .dilation = 2}));
  g.output(g.convolve(image, {.channels = 9, .taps = 2, .groups = 3}));
  g.output(g.convolve(g.input({1, 3, 29}), {.channels = 7, .taps = 5, .stride = 3, .padding = 1}));
  g.output(g.convolve(g.input({1, 2, 5, 4, 5}), {.channels = 3, .taps = 3, .padding = 1}));
  check();
}

TEST_P(Kernels, ConvolutionWithManyChannels) {
  g.output(g.relu(g.convolve(g.input({1, 67, 17, 15}), {.channels = 65, .taps = 3, .padding = 1})));
  check();
}

TEST_P(Kernels, AChainOfConvolutionsAtAnySizes) {
  const Extent batch = g.symbol(2);
  const Extent side = g.symbol(14, 1);
  const Value x = g.convolve(g.input({batch, 3, side, side + 1}), {.channels = 19});
  const Value y = g.convolve(g.relu(x), {.channels = 19, .taps = 3, .padding = 1, .groups = 19});
  g.output(g.plus(g.convolve(g.tanh(y), {.channels = 19, .taps = 3, .padding = 1}), x));
  check({{0, 3}, {1, 1}, {3, 2}, {2, 9}});
}

TEST_P(Kernels, Windows) {
  const Value image = g.input({2, 21, 13, 11});
  g.output(g.convolve(image, {.channels = 21, .taps = 5, .stride = 2, .padding = 2, .groups = 21}));
  Value x = build::pad(g, image, {0, 0, 1, 1}, {0, 0, 1, 2}, Scalar::lowest(DType::F32));
  for (const int axis : {2, 3}) x = g.add(op::Unfold{axis, 3, 2}, {x});
  g.output(build::reduce(g, ElementOp::Max, x, {4, 5}));
  check();
}

TEST_P(Kernels, AttentionAtAnySizes) {
  const Extent queries = g.symbol(50);
  const Extent keys = g.symbol(50);
  const Values operands{g.input({2, queries, 7}), g.input({2, keys, 7}), g.input({2, keys, 13})};
  g.output(attend(operands));
  g.output(attend(operands, /*causal=*/true));
  check({{1, 1}, {0, 5}, {5, 0}, {3, 203}, {131, 5}, {131, 131}});
}

TEST_P(Kernels, AttentionOverInterleavedHeads) {
  for (const DType dtype : {DType::F32, DType::F64}) {
    const Value x = g.permute(g.reshape(g.input({101, 15}, dtype), {101, 3, 5}), {1, 0, 2});
    g.output(g.tanh(g.permute(attend({x, x, x}, /*causal=*/true), {1, 0, 2})));
  }
  check();
}

TEST_P(Kernels, CausalAttentionWithAShortLastPanelAndMoreKeysThanQueries) {
  for (const DType dtype : {DType::F32, DType::F64}) {
    const int queries = GetParam().target.panel_width(dtype) + 2;
    const Value keys = g.input({2, 3 * queries, 7}, dtype);
    g.output(attend({g.input({2, queries, 7}, dtype), keys, keys}, /*causal=*/true));
  }
  check();
}

TEST_P(Kernels, AttentionWithMaskedRowsAndBlocks) {
  constexpr int keys = 205;
  const Value mask = build::broadcast(g, g.input({19, keys}), {2, 19, keys});
  g.output(attend({g.input({2, 19, 7}), g.input({2, keys, 7}), g.input({2, keys, 9}), mask}));
  check({{}}, [](std::vector<Array>& inputs) {
    const auto row = [&](int number) { return inputs[0].elements.begin() + number * keys; };
    std::fill_n(row(0), keys, -INFINITY);
    std::fill_n(row(5), keys - 1, -INFINITY);
    std::fill_n(row(6) + 1, keys - 1, -INFINITY);
    std::fill_n(row(18), keys, -INFINITY);
    row(7)[100] = NAN;
  });
}

TEST_P(Kernels, RowsAlongEachAxis) {
  const Value x = g.input({5, 19, 67});
  for (const int axis : {0, 1, 2}) g.output(g.softmax(x, axis));
  g.output(g.sum(g.times(x, x), {0, 2}));
  check();
}

TEST_P(Kernels, TheLargestMagnitudeIsNaNIfAnyIs) {
  const Value magnitudes = g.map(ElementOp::Abs, {g.input({5, 67})});
  for (const int axis : {0, 1}) g.output(build::reduce(g, ElementOp::Max, magnitudes, {axis}));
  check({{}}, [](std::vector<Array>& inputs) {
    inputs[0].elements[3] = -NAN;
    inputs[0].elements[4] = inputs[0].elements[70] = -INFINITY;
    inputs[0].elements.back() = NAN;
  });
}

TEST_P(Kernels, RowsOfAnyLength) {
  const Extent rows = g.symbol(9);
  g.output(g.softmax(g.input({rows, g.symbol(100)}), 1));
  check({{0, 3}, {3, 0}, {1, 1}, {9, 31}, {2, 20001}});
}

TEST_P(Kernels, ARowThatHasOneElementOrNone) {
  const Value x = g.input({9, g.symbol(1, 0, 1)});
  g.output(g.map(ElementOp::Sub, {x, g.sum(x, {1})}));
  check({{1}, {0}});
}

TEST_P(Kernels, ColumnSumsFarWiderThanTheirHint) {
  // The hint makes a trip three vectors long, and each task must still hold whole trips.
  g.output(g.sum(g.input({2048, g.symbol(3 * GetParam().target.loop_lanes())}), {0}));
  check({{90}, {101}});
}

TEST_P(Kernels, ALongSumInParts) {
  g.output(g.sum(g.input({3 * 23456}), {0}));
  g.output(g.sum(g.input({7, 2, 10007}), {0, 2}));
  check();
}

TEST_P(Kernels, Gathers) {
  const Value rows = build::broadcast(g, g.input({11, 1}, DType::I64), {11, 37});
  g.output(g.add(op::Gather{{op::Gather::indexed, 1}}, {g.weight({3, 37}), rows}));
  g.output(
      g.add(op::Gather{{0, op::Gather::indexed}}, {g.input({5, 3}), g.input({5, 19}, DType::I64)}));
  check();
}

TEST(Compile, ALongChainOfShufflesStaysSmall) {
  for (const bool with_work : {false, true}) {
    Sketch g;
    Value x = g.input({6, 35});
    for (int i = 0; i < 40; ++i) {
      x = g.transpose(g.reshape(x, i % 2 == 0 ? Shape{10, 21} : Shape{14, 15}));
      if (with_work) x = g.relu(x);
    }
    g.output(g.matmul(g.input({3, 15}), x));
    const auto is_small = [](std::string_view stage, const std::string& text) {
      if (stage == "plan") {
        EXPECT_LT(text.size(), 100000U);
      }
    };
    EXPECT_TRUE(Trial(g).passes(*compile(g, cpu::host_target(), {.observer = is_small}).program));
  }
}

TEST(Compile, ShufflesOfALargeTensorDoNotOverflow) {
  Sketch g;
  Value x = g.input({1001, 4096});
  for (int i = 0; i < 12; ++i) {
    x = g.relu(g.transpose(g.reshape(x, i % 2 == 0 ? Shape{1792, 2288} : Shape{2002, 2048})));
  }
  g.output(x);
  EXPECT_LE(compile(g, cpu::host_target()).report.steps, 8);
}

TEST(Compile, ALongChainOfDiamondsStaysSmall) {
  Sketch g;
  Value x = g.input({5, 5});
  for (int i = 0; i < 300; ++i) x = g.map(ElementOp::Max, {x, g.transpose(x)});
  g.output(x);
  EXPECT_TRUE(Trial(g).passes(*compile(g, cpu::host_target()).program));
}

Sketch two_layers() {
  Sketch g;
  const Value x = g.input({9, 13});
  const Value scaled = g.times(g.linear(x, 13), g.weight({13}));
  g.output(g.softmax(g.matmul(scaled, g.transpose(g.linear(x, 13))), 1));
  return g;
}

TEST(Compile, NoOptionChangesTheAnswers) {
  const Sketch g = two_layers();
  const Trial trial(g);
  const Compiled unfrozen = compile(g, cpu::host_target(), {.freeze = false});
  EXPECT_EQ(unfrozen.report.prepared_weights, 0);
  EXPECT_TRUE(trial.passes(*unfrozen.program));
  for (const std::string_view pass : optional_passes()) {
    const Compiled compiled =
        compile(g, cpu::host_target(), {.disabled_passes = {std::string(pass)}});
    EXPECT_GT(compiled.report.prepared_weights, 0);
    EXPECT_TRUE(trial.passes(*compiled.program)) << pass;
  }
}

TEST(Compile, AnUnknownPassNamesTheNearest) {
  EXPECT_THAT([] { compile(two_layers(), cpu::host_target(), {.disabled_passes = {"simplfy"}}); },
              ThrowsMessage<Error>(HasSubstr("'simplify'")));
}

TEST(Compile, LayersThatAreAlikeShareTheirKernels) {
  const auto report = [](int layers) {
    Sketch g;
    Value x = g.input({9, 13});
    for (int i = 0; i < layers; ++i) x = g.relu(g.linear(x, 13));
    g.output(x);
    return compile(g, cpu::host_target()).report;
  };
  const CompileReport few = report(3);
  const CompileReport many = report(12);
  EXPECT_EQ(many.steps, 12);
  EXPECT_EQ(many.kernels, few.kernels);
  EXPECT_EQ(many.arena_bytes, few.arena_bytes);
}

TEST(Compile, WorkOnDifferentPartsOfATensorSharesOneKernel) {
  Sketch g;
  const Value x = g.input({40, 9, 13});
  Values parts;
  for (int i = 0; i < 40; ++i) parts.push_back(g.tanh(build::slice(g, x, 0, 39 - i, 1)));
  g.output(build::concat(g, parts, 1));
  const Compiled compiled = compile(g, cpu::host_target());
  EXPECT_EQ(compiled.report.kernels, 1);
  EXPECT_TRUE(Trial(g).passes(*compiled.program));
}

TEST(Compile, AnIndexOutOfRangeRaisesAndReadsNothing) {
  for (const int64_t length : {1, 3}) {
    Sketch g;
    g.output(
        g.add(op::Gather{{op::Gather::indexed}}, {g.input({length}), g.input({19}, DType::I64)}));
    const Compiled compiled = compile(g, cpu::host_target());
    const std::vector<float> table(length);
    std::vector<float> result(19);
    for (const int64_t wrong : {int64_t{-1}, length, INT64_MAX / 8}) {
      std::vector<int64_t> indices(19);
      indices.back() = wrong;
      const std::vector<runtime::Argument> inputs{{table.data()}, {indices.data()}};
      const std::vector<void*> outputs{result.data()};
      cpu::Device device;
      EXPECT_THAT([&] { compiled.program->run(device, {{}, inputs, outputs}); },
                  ThrowsMessage<Error>(HasSubstr("out of range")));
    }
  }
}

}  // namespace
}  // namespace vitrify

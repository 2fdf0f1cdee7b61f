#include "deploy/model.h"

#include <thread>

#include "../file/samples.h"
#include "../graph/sketch.h"
#include "../no_cache.h"
#include "deploy/finish.h"
#include "graph/rewrite.h"
#include "passes/quantize.h"

namespace vitrify::deploy {
namespace {

using file::archive_of;
using file::fails;
using file::View;
using testing::ElementsAre;
using Floats = std::vector<float>;

View view(Floats& values, const Integers& shape, const Integers& strides = {}) {
  return {DType::F32, shape, strides, values.data()};
}

Floats call(Model& model, const std::vector<View>& inputs) {
  const Integers shape = model.signature().output_shape(0, model.signature().bind(inputs));
  Floats result(file::count_bytes(DType::F32, shape) / sizeof(float));
  model.run(inputs, std::array{view(result, shape)});
  return result;
}

file::Archive saved(const file::Archive& archive) {
  return file::read_archive(file::joined(file::write_archive(archive)));
}

TEST(Signature, NamesTheInputThatIsWrong) {
  Sketch g;
  const Extent n = g.symbol(2, 1, 8);
  g.input({2 * n + 1, 3});
  g.output(g.input({n}));
  g.require_less_equal(mod(n, 4), 2, "a rule");
  file::Archive archive = archive_of(g);
  archive.entries[0].symbols = {"rows"};
  const Signature signature(saved(archive));
  const auto bind = [&](const Integers& a, const Integers& b, DType dtype = DType::F32) {
    return
        [=, &signature] { return signature.bind(std::array{View{dtype, a}, View{DType::F32, b}}); };
  };
  const auto says = [](const char* words) { return fails(ErrorKind::Invalid, words); };
  EXPECT_THAT(bind({11, 3}, {5})(), ElementsAre(5));
  EXPECT_THAT(signature.inputs()[0].max_shape, ElementsAre(17, 3));
  EXPECT_THAT([&] { signature.bind({}); }, says("takes 2 inputs (x0, x1), but got 0"));
  EXPECT_THAT(bind({3, 3}, {1}, DType::F64),
              says("the input 'x0' is float64[3, 3], but must be float32[2*rows + 1, 3]"));
  EXPECT_THAT(bind({3, 3}, {1, 1}),
              says("'x1' is float32[1, 1], but must be float32[rows]: its rank"));
  EXPECT_THAT(bind({3, 4}, {1}), says("axis 1 of size 3"));
  EXPECT_THAT(bind({19, 3}, {9}), says("axis 0 in the range 3 to 17"));
  EXPECT_THAT(bind({4, 3}, {1}), says("no whole number makes axis 0 fit"));
  EXPECT_THAT(bind({5, 3}, {1}), says("where rows is 2 (from axis 0 of 'x0')"));
  EXPECT_THAT(bind({7, 3}, {3}), says(", for a rule"));
}

TEST(Signature, NeedsEachSymbolInAnInput) {
  Sketch g;
  const Extent n = g.symbol(2);
  g.output(g.input({n * n}));
  EXPECT_THAT([&] { Signature{archive_of(g)}; },
              fails(ErrorKind::Invalid, "determines the size 's0'"));
}

TEST(Model, TakesTensorsOfAnyStridesUnlessAWrittenInputOverlapsAnother) {
  Sketch g;
  const Value a = g.input({2, 2});
  const Value b = g.input({2, 2});
  g.add_update(g.plus(a, g.transpose(b)), 0);
  g.output(g.times(b, b));
  Model model(saved(archive_of(g)));
  Floats x{1, 2, 3, 4};
  Floats y(8);
  Floats same = x;
  const std::array spread{view(y, {2, 2}, {8, 16})};
  EXPECT_THAT([&] { model.run(std::array{view(x, {2, 2}), view(x, {2, 2})}, spread); },
              fails(ErrorKind::Invalid, "shares memory with input"));
  model.run(std::array{view(x, {2, 2}), view(same, {2, 2})}, spread);
  EXPECT_THAT(x, ElementsAre(2, 5, 5, 8));
  EXPECT_THAT(y, ElementsAre(1, 0, 9, 0, 4, 0, 16, 0));
  EXPECT_THAT(
      [&] { model.run(std::array{view(x, {2, 2}), view(same, {2, 2})}, std::array{view(y, {8})}); },
      fails(ErrorKind::Invalid, "the output 'y0' is float32[8], but must be float32[2, 2]"));
}

TEST(Model, KeepsItsStateAcrossCallsThreadsAndSaves) {
  Sketch g;
  const Value total = g.plus(g.input({1}), g.input({1}));
  g.add_update(total, 1);
  g.output(total);
  file::Archive archive = archive_of(g);
  archive.tensors.emplace("x1", file::floats({1}, {10}));
  Model model(saved(archive));
  Floats one{1};
  std::vector<std::jthread> threads;
  while (threads.size() < 8) {
    threads.emplace_back([&] {
      for (int i = 0; i < 500; ++i) call(model, {view(one, {1})});
    });
  }
  threads.clear();
  Model copy(saved(model.archive()));
  EXPECT_THAT(call(copy, {view(one, {1})}), ElementsAre(4011));
  EXPECT_EQ(model.state().at("x1").bytes.text(), file::floats({1}, {4010}).bytes.text());
  model.reset_state();
  EXPECT_THAT(call(model, {view(one, {1})}), ElementsAre(11));
  model.refit({{"x1", view(one, {1})}});
  EXPECT_THAT(call(model, {view(one, {1})}), ElementsAre(2));
}

TEST(Model, RefitsWhollyOrNotAtAll) {
  Sketch g;
  g.output(g.linear(g.input({1, 2}), 1));
  g.weight({7});
  file::Archive archive = archive_of(g);
  archive.aliases = {{"tied", "x2"}, {"unused", "x3"}};
  Model model(saved(finish(archive, 1)));
  EXPECT_EQ(model.refittable().size(), 3) << "an unused weight is dropped";
  Floats x{1, 10};
  Floats matrix{2, 3};
  Floats bias{100};
  model.refit({{"x1", view(matrix, {2, 1})}, {"tied", view(bias, {1})}});
  matrix = {0, 0};
  const auto refuses = [&](const char* name, const View& value, const char* words) {
    const NamedViews tensors{{"x1", view(matrix, {2, 1})}, {"x2", view(x, {1})}, {name, value}};
    EXPECT_THAT([&] { model.refit(tensors); }, fails(ErrorKind::Invalid, words));
  };
  refuses("tide", view(bias, {1}), "no weight 'tide'; did you mean 'tied'?");
  refuses("tied", view(x, {2}), "'tied' is float32[2], but must be float32[1]");
  refuses("tied", view(bias, {1}), "their new values differ");
  EXPECT_THAT(call(model, {view(x, {1, 2})}), ElementsAre(132));
}

TEST(Model, CompilesALongChainOfStepsThatCostNothing) {
  Sketch g;
  Value x = g.input({2});
  for (int i = 0; i < 20'000; ++i)
    x = build::bit_cast(g, build::bit_cast(g, x, DType::I32), DType::F32);
  g.output(x);
  Model model(saved(archive_of(g)));
  Floats values{1, 2};
  EXPECT_EQ(call(model, {view(values, {2})}), values);
}

struct Compression {
  const char* scheme;
  bool sparse;
  double bits;  ///< For each weight, with its share of the scales.
};

class Quantized : public testing::TestWithParam<Compression> {
 protected:
  static constexpr int64_t depth = 384;
  static constexpr int64_t columns = 67;

  /// One layer lies in a branch.
  static Graph graph() {
    Sketch g;
    const Value x = g.input({g.symbol(3, 1, 9), depth});
    const Value first = g.linear(x, columns);
    const Value holds = g.map(ElementOp::Less, {g.constant(0), g.reshape(g.sum(x, {0, 1}), {})});
    g.output(build::branch(g, holds, {first}, {g.plus(first, g.linear(x, columns))}, {first})[0]);
    const Graph source = prune(g);
    const passes::Layers layers = passes::find_layers(source);
    const auto& [scheme, sparse, bits] = GetParam();
    const passes::Choice choice{scheme ? &passes::scheme_named(scheme) : nullptr, sparse};
    return passes::quantize(source, layers, std::vector(2, choice));
  }

  Floats answer(Model& model) { return call(model, {view(x_, {2, depth})}); }

 private:
  Floats x_ = Floats(2 * depth, 0.5F);
};

TEST_P(Quantized, IsSavedAsCodesAndRefitsFromFloats) {
  const file::Archive draft = archive_of(graph());
  const file::Archive finished = saved(finish(draft, 2));
  size_t bytes = 0;
  for (const auto& [name, array] : finished.tensors) bytes += array.bytes.size();
  const double biases = 2 * columns * sizeof(float);
  EXPECT_NEAR((bytes - biases) * 8 / (2 * depth * columns), GetParam().bits, 0.01);

  Model unsaved(draft);
  Model model(finished);
  EXPECT_EQ(answer(model), answer(unsaved));
  EXPECT_EQ(model.report().steps, unsaved.report().steps) << "no call unpacks the codes";
  EXPECT_LE(model.prepared_bytes(), unsaved.prepared_bytes());

  const file::Archive other = archive_of(graph(), 5);
  NamedViews tensors;
  for (const auto& [name, array] : other.tensors) tensors.emplace(name, array.view());
  model.refit(tensors);
  Model expected(other);
  EXPECT_EQ(answer(model), answer(expected));
  EXPECT_NE(answer(model), answer(unsaved));
}

constexpr double scale = 32.0 / 384;
INSTANTIATE_TEST_SUITE_P(
    Schemes, Quantized,
    testing::Values(Compression{"int8wo", false, 8 + scale},
                    Compression{"int8dq", false, 8 + scale}, Compression{"int8dq", true, 5 + scale},
                    Compression{"int4wo", false, 4.5}, Compression{"int4dq", false, 4.5},
                    Compression{"fp6", false, 6 + scale}, Compression{"fp8dq", false, 8 + scale},
                    Compression{nullptr, true, 17}));

}  // namespace
}  // namespace vitrify::deploy

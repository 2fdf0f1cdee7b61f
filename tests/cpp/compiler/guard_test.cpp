// Every `Trial` runs against guards, and so every weight format does. These tests add the dtypes
// that the reference lacks, and sweep each kernel template through the sizes that leave a tail.

#include <gmock/gmock.h>

#include <random>

#include "../graph/sketch.h"
#include "guarded_call.h"
#include "trial.h"

namespace vitrify {
namespace {

using testing::HasSubstr;

using Bytes = std::vector<std::byte>;

/// Zeros and ones, in every byte: a bool, a small integer, or a finite float.
void fill_inputs(const GuardedCall& call) {
  std::minstd_rand random;  // NOLINT(cert-msc*): the same data each time
  for (const std::span input : call.inputs) {
    for (std::byte& byte : input) byte = static_cast<std::byte>(random() % 2);
  }
}

class Guards : public testing::TestWithParam<NamedTarget> {
 protected:
  /// The answers must depend neither on where the buffers lie nor on what they held before.
  void sweep(const std::string& title, const std::vector<Integers>& sizes) const {
    std::string plan;
    const auto keep_plan = [&](std::string_view stage, const std::string& text) {
      if (stage == "plan") plan = text;
    };
    const Compiled compiled = compile(g, GetParam().target, {.observer = keep_plan});
    EXPECT_THAT(plan, HasSubstr("tasks\n" + title));
    for (const Integers& each : sizes) {
      const auto results = [&](GuardPage guard, int fill) {
        const GuardedCall call(g, each, guard, fill);
        const cpu::GuardPageAllocator allocator = guard_internals(guard, fill);
        fill_inputs(call);
        call.run(*compiled.program);
        Bytes all;
        for (const std::span output : call.outputs)
          all.insert(all.end(), output.begin(), output.end());
        return all;
      };
      EXPECT_TRUE(results(GuardPage::After, 0xff) == results(GuardPage::Before, 0))
          << testing::PrintToString(each);
    }
  }

  /// Sizes for the symbols, of which the first takes every remainder by two of the widest vectors.
  std::vector<Integers> odd_sizes() const {
    std::vector<Integers> all;
    for (int64_t n = 1; n <= 33; ++n) {
      all.push_back({n, n * 7 % 34, n * 11 % 34});
      all.back().resize(g.symbols().size());
    }
    return all;
  }

  Value widened(Value value) { return g.cast(value, DType::F32); }

  Sketch g;
};

INSTANTIATE_TEST_SUITE_P(, Guards, testing::ValuesIn(float_targets()),
                         [](const auto& test) { return test.param.name; });

constexpr std::array narrow_dtypes{DType::Bool, DType::I8, DType::I16, DType::F16, DType::BF16};

TEST_P(Guards, MapsRowsAndTransposesOfNarrowTypes) {
  const Shape shape{g.symbol(30, 1), g.symbol(30, 1)};
  for (const DType dtype : narrow_dtypes) {
    const Value x = g.input(shape, dtype);
    g.output(g.transpose(x));
    g.output(g.cast(g.softmax(widened(x), 1), dtype));
  }
  sweep("loops", odd_sizes());
}

TEST_P(Guards, ProductsOfHalves) {
  const Shape sizes{g.symbol(20, 1), g.symbol(20, 1), g.symbol(20, 1)};
  for (const DType dtype : {DType::F16, DType::BF16}) {
    const Value x = widened(g.input({sizes[1], sizes[2]}, dtype));
    g.output(g.cast(g.matmul(x, widened(g.input({sizes[2], sizes[0]}, dtype))), dtype));
    const Value y = widened(g.input({sizes[0], 37}, dtype));
    g.output(g.cast(g.matmul(y, widened(g.weight({37, 67}, dtype))), dtype));
  }
  sweep("tile", odd_sizes());
}

TEST_P(Guards, AttentionWithAMask) {
  const Shape sizes{g.symbol(40, 1), g.symbol(40, 1)};
  const auto half = [&](const Shape& shape) { return widened(g.input(shape, DType::F16)); };
  const Values operands{half({sizes[0], 7}), half({sizes[1], 7}), half({sizes[1], 13}),
                        widened(g.input(sizes, DType::Bool))};
  g.output(g.cast(g.add(op::Attention{Scalar::real(DType::F32, 0.5)}, operands), DType::F16));
  sweep("attention", odd_sizes());
}

TEST_P(Guards, Winograd) {
  const Value image = g.input({1, 35, g.symbol(13, 1), g.symbol(19, 1)}, DType::BF16);
  g.output(g.cast(g.convolve(widened(image), {37, 3, 1, 1}), DType::BF16));
  std::vector<Integers> sizes = odd_sizes();
  sizes.resize(9);
  sweep("winograd", sizes);
}

TEST_P(Guards, Sorts) {
  const Shape shape{g.symbol(30, 1), 3};
  using enum op::Sort::Order;
  for (const auto& [order, dtype] : {std::pair(Stable, DType::I8),
                                     {Unstable, DType::I16},
                                     {Sorted, DType::F64},
                                     {Any, DType::F32}}) {
    g.output(g.add(op::Sort{0, ceil_div(shape[0], 2), false, order}, {g.input(shape, dtype)}));
  }
  sweep("sort", odd_sizes());
}

/// Runs with each internal buffer a few bytes shorter than it was asked for.
void run_short(const Graph& graph, const runtime::Program& program) {
  const GuardedCall call(graph, {}, GuardPage::After);
  const cpu::GuardPageAllocator allocator(
      [](size_t bytes) { return guarded_memory(bytes > 0 ? bytes - 4 : 0, GuardPage::After); });
  call.run(program);
}

TEST(GuardsDeathTest, ReachTemporariesPreparedWeightsAndScratchMemory) {
  std::array<Sketch, 3> graphs;
  auto& [temporary, prepared, scratch] = graphs;
  temporary.output(temporary.tanh(temporary.tanh(temporary.input({5}))));
  prepared.output(prepared.plus(prepared.input({5}), prepared.tanh(prepared.weight({5}))));
  scratch.output(scratch.add(op::Sort{0, 8}, {scratch.input({8})}));
  for (const Sketch& g : graphs) {
    const Compiled compiled = compile(g, cpu::host_target(), {.disabled_passes = {"fuse"}});
    EXPECT_TRUE(Trial(g).passes(*compiled.program));
    EXPECT_DEATH(run_short(g, *compiled.program), "");
  }
}

}  // namespace
}  // namespace vitrify

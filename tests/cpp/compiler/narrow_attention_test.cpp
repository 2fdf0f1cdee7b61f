// Attention whose products take a matrix instruction.

#include <gtest/gtest.h>

#include "../graph/sketch.h"
#include "cpu/select/algorithms.h"
#include "trial.h"

namespace vitrify {
namespace {

class NarrowAttention : public testing::TestWithParam<NamedTarget> {
 protected:
  /// Scores of a few units, so that some keys matter far more than others.
  void attend(const Extent& queries, const Extent& keys, int64_t depth, int64_t columns,
              bool causal = false, bool has_bias = false) {
    const auto matrix = [&](const Extent& rows, int64_t length) {
      const Value value = g.input({2, rows, length});
      return is_half ? g.cast(g.cast(value, DType::BF16), DType::F32) : value;
    };
    Values operands{matrix(queries, depth), matrix(keys, depth), matrix(keys, columns)};
    if (has_bias) {
      const Value is_hidden = g.map(ElementOp::Less, {g.input({queries, keys}), g.constant(0)});
      const Value bias =
          g.map(ElementOp::Select, {is_hidden, g.constant(-HUGE_VAL), g.constant(1)});
      operands.push_back(build::broadcast(g, bias, {2, queries, keys}));
    }
    g.output(
        g.add(op::Attention{Scalar::real(DType::F32, 5 / std::sqrt(depth)), causal}, operands));
  }

  void check(double error) {
    const Extent queries = g.symbol(70, 1);
    const Extent keys = g.symbol(140, 1);
    attend(queries, keys, 24, 19, false, true);
    attend(queries, keys, 72, 40, true);
    attend(21, 129, 64, 7);
    const cpu::Target& target = GetParam().target;
    const bool is_narrowed = is_half ? target.fastest(DType::BF16).has_value()
                                     : target.isa.integer_dot().value_or(DType::I16) != DType::I16;
    EXPECT_EQ(count(cpu::choose_algorithms(g, target, 0, {}, !is_half), "dot_attention"),
              is_narrowed ? 3 : 0);
    if (!is_narrowed) return;
    const Compiled compiled = compile(g, target, {.quantize_attention = !is_half});
    for (const Integers& sizes : {Integers{70, 140}, {3, 1}, {17, 65}}) {
      // Multiples of 1/128 are exact in bfloat16, which the reference does not round to.
      Trial trial(g, sizes, [](std::vector<reference::Array>& inputs) {
        for (reference::Array& input : inputs) {
          for (double& element : input.elements) element = std::round(element * 128) / 128;
        }
      });
      trial.allow(error);
      EXPECT_TRUE(trial.passes(*compiled.program));
    }
  }

  Sketch g;
  bool is_half = false;
};

INSTANTIATE_TEST_SUITE_P(, NarrowAttention, testing::ValuesIn(runnable_targets()),
                         [](const auto& test) { return test.param.name; });

// The values are at most 1, and each probability is rounded by at most 2^-8 of itself.
TEST_P(NarrowAttention, InBfloat16) {
  is_half = true;
  check(0x1p-8);
}

TEST_P(NarrowAttention, InInt8) { check(0.04); }

}  // namespace
}  // namespace vitrify

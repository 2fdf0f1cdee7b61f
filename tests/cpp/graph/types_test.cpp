#include "graph/types.h"

#include <gmock/gmock.h>

#include <algorithm>

#include "base/error.h"
#include "graph/print.h"

namespace vitrify {
namespace {

using testing::HasSubstr;
using enum DType;

class Types : public testing::Test {
 protected:
  Value in(const Shape& shape, DType dtype = F32) {
    return graph.add_input({dtype, shape}, row_major_strides(shape));
  }

  /// The result's type, or why there is none.
  std::string infer(const Operation& operation, const Values& operands = {}) {
    try {
      return to_string(graph[graph.add(operation, operands)].type);
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::Invalid);
      return error.what();
    }
  }

  bool admits(int64_t size) const {
    return std::ranges::all_of(graph.checks(), [&](const auto& check) {
      return check.first.evaluate(Integers{size}) >= 0;
    });
  }

  Graph graph;
  Extent n = graph.add_symbol({{0, INT64_MAX}, 8});
  Scalar one = Scalar::real(F32, 1);
};

TEST_F(Types, AnErrorNamesTheOperationAndItsOperands) {
  EXPECT_EQ(infer(op::Matmul{}, {in({2, 3}), in({4, n})}),
            "matmul(float32[2, 3], float32[4, s0]): matching sizes: 3 is not 4");
  EXPECT_THAT(infer(op::Materialize{}, {Value{99}}), HasSubstr("not yet defined"));
}

TEST_F(Types, MapsNeitherBroadcastNorPromote) {
  const op::Map add{ElementOp::Add, F32};
  EXPECT_EQ(infer(add, {in({n}), in({n})}), "float32[s0]");
  EXPECT_EQ(infer(op::Map{ElementOp::Less, Bool}, {in({2}), in({2})}), "bool[2]");
  EXPECT_EQ(infer(op::Map{ElementOp::Select, F16}, {in({2}, Bool), in({2}, F16), in({2}, F16)}),
            "float16[2]");
  EXPECT_THAT(infer(add, {in({2})}), HasSubstr("2 operands"));
  EXPECT_THAT(infer(add, {in({2}), in({1})}), HasSubstr("1 is not 2"));
  EXPECT_THAT(infer(add, {in({2}), in({})}), HasSubstr("ranks"));
  EXPECT_THAT(infer(add, {in({2}), in({2}, F64)}), HasSubstr("dtypes"));
  EXPECT_THAT(infer(add, {in({2}, F16), in({2}, F16)}), HasSubstr("does not take float16"));
  EXPECT_THAT(infer(op::Map{ElementOp::Exp, F64}, {in({2})}), HasSubstr("cannot give float64"));
}

TEST_F(Types, Views) {
  const Value x = in({n, 1, 6});
  EXPECT_EQ(infer(op::Reshape{{n * 2, 3}}, {x}), "float32[2*s0, 3]");
  EXPECT_EQ(infer(op::Permute{{2, 0, 1}}, {x}), "float32[6, s0, 1]");
  EXPECT_EQ(infer(op::Broadcast{{n, 5, 6}}, {x}), "float32[s0, 5, 6]");
  EXPECT_EQ(infer(op::Slice{2, 5, 3, -2}, {x}), "float32[s0, 1, 3]");
  EXPECT_EQ(infer(op::Slice{2, 9, 0}, {x}), "float32[s0, 1, 0]");
  EXPECT_EQ(infer(op::Extend{2, 1, 2}, {x}), "float32[s0, 1, 9]");
  EXPECT_EQ(infer(op::Unfold{2, 2, 2, 2}, {x}), "float32[s0, 1, 2, 2]");
  EXPECT_TRUE(graph.checks().empty());

  EXPECT_THAT(infer(op::Reshape{{5}}, {in({2, 3})}), HasSubstr("number of elements"));
  EXPECT_THAT(infer(op::Reshape{{-2, -3}}, {in({2, 3})}), HasSubstr("a size"));
  EXPECT_THAT(infer(op::Permute{{0, 0, 1}}, {x}), HasSubstr("each axis once"));
  EXPECT_THAT(infer(op::Broadcast{{n, 1, 12}}, {x}), HasSubstr("6 is not 12"));
  EXPECT_THAT(infer(op::Slice{2, 2, 3, 2}, {x}), HasSubstr("bounds"));
  EXPECT_THAT(infer(op::Slice{2, 3, 3, -2}, {x}), HasSubstr("bounds"));
  EXPECT_THAT(infer(op::Slice{3, 0, 1}, {x}), HasSubstr("no axis 3"));
  EXPECT_THAT(infer(op::Extend{0, 1, 0}, {in({0})}), HasSubstr("an edge"));
  EXPECT_THAT(infer(op::Unfold{2, 7}, {x}), HasSubstr("a window within"));
}

TEST_F(Types, Movements) {
  const Value x = in({n, 4});
  EXPECT_EQ(infer(op::Pad{{1, 0}, {2, 3}, one}, {x}), "float32[s0 + 3, 7]");
  EXPECT_EQ(infer(op::Concat{0}, {x, in({2, 4}), x}), "float32[2*s0 + 2, 4]");
  const op::Gather rows{{op::Gather::indexed, 1}};
  EXPECT_EQ(infer(rows, {in({9, 4}), in({n, 4}, I64)}), "float32[s0, 4]");

  EXPECT_THAT(infer(op::Pad{{0, -1}, {0, 0}, one}, {x}), HasSubstr("a size"));
  EXPECT_THAT(infer(op::Pad{{0}, {0}, one}, {in({2}, I32)}), HasSubstr("another dtype"));
  EXPECT_THAT(infer(op::Concat{0}, {x, in({2, 5})}), HasSubstr("5 is not 4"));
  EXPECT_THAT(infer(op::Concat{0}), HasSubstr("no operand"));
  EXPECT_THAT(infer(rows, {x, in({2, 4}, I32)}), HasSubstr("int64"));
  EXPECT_THAT(infer(rows, {in({9, 4}), in({2, 5}, I64)}), HasSubstr("a gathered axis"));
  EXPECT_THAT(infer(rows, {in({0, 4}), in({2, 4}, I64)}), HasSubstr("an indexed axis"));
}

TEST_F(Types, SumsAndProducts) {
  const Value x = in({2, n, 4});
  EXPECT_EQ(infer(op::Reduce{ElementOp::Max, {0, 2}}, {x}), "float32[1, s0, 1]");
  EXPECT_EQ(infer(op::Matmul{}, {x, in({2, 4, 5}), in({5})}), "float32[2, s0, 5]");
  const Value bytes = in({6, 2}, DType::U8);
  EXPECT_EQ(infer(op::Decode{Format::Fp6}, {bytes, in({6, 2})}), "float32[6, 2]");
  EXPECT_THAT(infer(op::Decode{Format::Fp6, 3}, {bytes, in({6, 2})}), HasSubstr("the zero of fp6"));
  EXPECT_THAT(infer(op::Decode{Format::Int4}, {in({6, 2}), in({6, 2})}), HasSubstr("not held as"));
  EXPECT_EQ(infer(op::Spread{}, {in({6, 2}), bytes}), "float32[12, 2]");
  EXPECT_THAT(infer(op::Map{ElementOp::BitCast, DType::F32}, {bytes}), HasSubstr("cannot give"));
  EXPECT_EQ(infer(op::Attention{one}, {x, in({2, 7, 4}), in({2, 7, 3}), in({2, n, 7})}),
            "float32[2, s0, 3]");
  const op::Convolution strided{{2}, {1}, {1}, {1}, 2};
  EXPECT_EQ(infer(strided, {in({n, 4, 9}), in({6, 2, 3})}), "float32[s0, 6, 5]");

  EXPECT_THAT(infer(op::Reduce{ElementOp::Sub, {0}}, {x}), HasSubstr("cannot be used to reduce"));
  EXPECT_THAT(infer(op::Reduce{ElementOp::Add, {2, 0}}, {x}), HasSubstr("ascend"));
  EXPECT_THAT(infer(op::Matmul{}, {x, in({3, 4, 5})}), HasSubstr("2 is not 3"));
  EXPECT_THAT(infer(op::Matmul{}, {x, in({2, 4, 5}), in({4})}), HasSubstr("4 is not 5"));
  EXPECT_THAT(infer(op::Matmul{}, {in({4}), in({4})}), HasSubstr("matrices"));
  EXPECT_THAT(infer(op::Attention{one}, {x, in({2, 7, 4}), in({2, 6, 3})}),
              HasSubstr("7 is not 6"));
  EXPECT_THAT(infer(strided, {in({1, 4, 9}), in({5, 2, 3})}), HasSubstr("groups"));
  EXPECT_THAT(infer(strided, {in({1, 4, 2}), in({6, 2, 5})}), HasSubstr("a window within"));
}

TEST_F(Types, WhatCannotBeProvedIsCheckedOnEntry) {
  EXPECT_EQ(infer(op::Slice{0, 0, n}, {in({512})}), "float32[s0]");
  EXPECT_TRUE(admits(0) && admits(512));
  EXPECT_FALSE(admits(513));

  EXPECT_EQ(infer(op::Reshape{{floor_div(n, 4), 4}}, {in({n})}), "float32[(s0 // 4), 4]");
  EXPECT_TRUE(admits(8));
  EXPECT_FALSE(admits(9));
}

TEST_F(Types, ARefusedNodeLeavesNoCheckBehind) {
  EXPECT_THAT(infer(op::Map{ElementOp::Add, F32}, {in({n, 2}), in({8, 3})}),
              HasSubstr("3 is not 2"));
  EXPECT_TRUE(graph.checks().empty());
}

}  // namespace
}  // namespace vitrify

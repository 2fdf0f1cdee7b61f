// The forms that later stages rely on, and the refusals. Values are compared with eager PyTorch's
// in tests/python/operators.

#include "aten/lower.h"

#include <gmock/gmock.h>

#include <algorithm>

#include "base/error.h"
#include "graph/types.h"

namespace vitrify::aten {
namespace {

using enum DType;
using testing::HasSubstr;

const Argument none;

Argument integer(const Extent& value) { return {value}; }

Argument list(const Shape& values) {
  std::vector<Argument> items;
  for (const Extent& value : values) items.push_back({value});
  return {items};
}

class Lower : public testing::Test {
 protected:
  Argument tensor(const Shape& shape, DType dtype = F32) {
    return {graph.add_input({dtype, shape}, row_major_strides(shape))};
  }

  Node lowered(const std::string& name, const std::vector<Argument>& arguments, const Type& type) {
    const std::optional<Value> result = lower(graph, {name, arguments, {type}}).at(0);
    verify(graph);
    return graph[result.value()];
  }

  std::string refusal(const Call& call) {
    try {
      lower(graph, call);
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::Unsupported);
      return error.what();
    }
    return "it was lowered";
  }

  int64_t count(std::string_view operation) const {
    return std::ranges::count(graph.values(), operation,
                              [&](Value value) { return name(graph[value].operation); });
  }

  DType compared_in(const Argument& a, const Argument& b, const Shape& shape) {
    return graph.dtype(lowered("aten.lt.Tensor", {a, b}, {Bool, shape}).operands[0]);
  }

  Graph graph;
};

TEST_F(Lower, ListsItsOperationsByFullName) {
  const std::vector<std::string> names = supported_operations();
  EXPECT_TRUE(std::ranges::is_sorted(names));
  EXPECT_THAT(names, testing::IsSupersetOf({"aten.add.Tensor", "aten.relu.default",
                                            "prims.convert_element_type.default"}));
}

TEST_F(Lower, RefusesWithTheReason) {
  const Argument x = tensor({4});
  const Type same{F32, {4}};
  EXPECT_THAT(refusal({"aten.rand_like.default", {x}, {same}}), HasSubstr("no lowering"));
  EXPECT_THAT(refusal({"aten.add.Tensor", {x}, {same}}), HasSubstr("argument is missing"));
  EXPECT_THAT(refusal({"aten.unsqueeze.default", {x, integer(3)}, {same}}),
              HasSubstr("there is no dimension 3"));
  EXPECT_THAT(refusal({"aten.full.default", {list({4}), integer(300)}, {Type{U8, {4}}}}),
              HasSubstr("300 does not fit in uint8"));
  const Argument masks{std::vector{tensor({4}, Bool)}};
  EXPECT_THAT(refusal({"aten.index.Tensor", {x, masks}, {same}}), HasSubstr("depend on data"));
}

TEST_F(Lower, HoldsResultsToTheTracedType) {
  const Argument x = tensor({4});
  EXPECT_THAT(refusal({"aten.clone.default", {x}, {Type{F32, {5}}}}), HasSubstr("float32[5]"));
  EXPECT_THAT(refusal({"aten.clone.default", {x}, {Type{I32, {4}}}}), HasSubstr("int32[4]"));
}

TEST_F(Lower, PromotesByCategoryAndThenByRank) {
  EXPECT_EQ(compared_in(tensor({2}, U8), tensor({2}, I8), {2}), I16);
  EXPECT_EQ(compared_in(tensor({2}, I8), tensor({}, I64), {2}), I8);
  EXPECT_EQ(compared_in(tensor({2}, I8), tensor({}, F64), {2}), F64);
  EXPECT_EQ(compared_in(tensor({2}, I64), {0.5}, {2}), F32);
  EXPECT_EQ(compared_in(tensor({2}, Bool), integer(2), {2}), I64);
  EXPECT_EQ(compared_in(tensor({}, F64), tensor({}, F32), {}), F64);
}

TEST_F(Lower, RoundsHalvesOnceForEachOperation) {
  const Node result =
      lowered("aten.gelu.default", {tensor({4}, BF16), {std::string("none")}}, {BF16, {4}});
  EXPECT_TRUE(result.is(ElementOp::Cast));
  EXPECT_EQ(count("cast"), 2);
}

TEST_F(Lower, AddsAVectorBiasWithinTheMatmulOnlyWhenUnscaled) {
  std::vector arguments{tensor({5}), tensor({3, 4}), tensor({4, 5}), integer(1), integer(1)};
  const Node plain = lowered("aten.addmm.default", arguments, {F32, {3, 5}});
  EXPECT_TRUE(plain.is<op::Matmul>());
  EXPECT_EQ(plain.operands.size(), 3);

  arguments[3] = integer(2);
  EXPECT_TRUE(lowered("aten.addmm.default", arguments, {F32, {3, 5}}).is(ElementOp::Add));
  arguments[3] = integer(0);
  EXPECT_EQ(lowered("aten.addmm.default", arguments, {F32, {3, 5}}).operands.size(), 2);
}

TEST_F(Lower, UpsamplesByAWholeFactorWithViewsAlone) {
  const Extent height = graph.add_symbol({{2, 4096}, 16});
  lowered("aten.upsample_nearest2d.vec",
          {tensor({1, 8, height, 5}), none, {std::vector<Argument>{{2.0}, {3.0}}}},
          {F32, {1, 8, height * 2, 15}});
  EXPECT_EQ(count("gather"), 0);
  EXPECT_TRUE(graph.checks().empty());
}

TEST_F(Lower, TransposesAConvolutionWithoutInsertingZeros) {
  lowered("aten.convolution.default",
          {tensor({1, 8, 5, 5}), tensor({8, 3, 2, 2}), tensor({3}), list({2}), list({0}), list({1}),
           Argument{true}, list({0}), integer(1)},
          {F32, {1, 3, 10, 10}});
  EXPECT_EQ(count("convolution"), 1);
  EXPECT_EQ(count("pad") + count("slice"), 0);
}

TEST_F(Lower, NeverReshapesTheInputOfAGroupNorm) {
  const Shape shape{2, 6, 7, 9};
  lowered("aten.native_group_norm.default",
          {tensor(shape), tensor({6}), tensor({6}), integer(2), integer(6), integer(63), integer(3),
           Argument{1e-5}},
          {F32, shape});
  for (const Value value : graph.values()) {
    EXPECT_FALSE(graph[value].is<op::Reshape>() && product(graph.shape(value)) == product(shape));
  }
}

TEST_F(Lower, RefusesAResultThatItDoesNotComputeOnlyIfThatIsUsed) {
  const Shape shape{1, 2, 5, 8};
  Call call{
      "aten._scaled_dot_product_flash_attention_for_cpu.default",
      {tensor(shape), tensor(shape), tensor(shape), Argument{0.0}, Argument{true}, none, none},
      {Type{F32, shape}, std::nullopt}};
  const auto results = lower(graph, call);
  EXPECT_TRUE(graph[results.at(0).value()].is<op::Attention>());
  EXPECT_FALSE(results.at(1).has_value());

  call.results[1] = Type{F32, {1, 2, 5}};
  EXPECT_THAT(refusal(call), HasSubstr("result 1 is used"));
}

TEST_F(Lower, SlicesFromTheEndOfASymbolicAxisWithoutAClamp) {
  const Extent length = graph.add_symbol({{2, INT64_MAX}, 16});
  const Node last = lowered(
      "aten.slice.Tensor",
      {tensor({length}), integer(0), integer(-1), integer(INT64_MAX), integer(1)}, {F32, {1}});
  EXPECT_EQ(last.as<op::Slice>()->start, length - 1);
  EXPECT_TRUE(graph.checks().empty());
}

TEST_F(Lower, WritesToAHalfCacheWithoutConvertingIt) {
  const Shape shape{2, 64, 8};
  const Argument cache = tensor(shape, BF16);
  const Argument entry = tensor({2, 1, 8}, BF16);
  const Argument position = tensor({1}, I64);
  const Argument indices{std::vector{none, position}};
  for (const Node& node :
       {lowered("aten.index_copy.default", {cache, integer(1), position, entry}, {BF16, shape}),
        lowered("aten.index_put.default", {cache, indices, entry, Argument{false}}, {BF16, shape}),
        lowered("aten.slice_scatter.default",
                {cache, entry, integer(1), integer(5), integer(6), integer(1)}, {BF16, shape})}) {
    EXPECT_TRUE(node.is<op::Scatter>());
    EXPECT_EQ(node.operands[0], std::get<Value>(cache.value));
  }
  EXPECT_EQ(count("cast"), 0);
}

TEST_F(Lower, PutsOneValueUnderAMaskWithASelect) {
  const Argument masks{std::vector{tensor({4}, Bool)}};
  const Node result = lowered("aten.index_put.default",
                              {tensor({4, 3}), masks, tensor({}), Argument{false}}, {F32, {4, 3}});
  EXPECT_TRUE(result.is(ElementOp::Select));
  EXPECT_EQ(count("scatter") + count("gather"), 0);
}

TEST_F(Lower, LeavesThePositionOfTheKthValueToEager) {
  Call call{"aten.kthvalue.default",
            {tensor({9}), integer(3), integer(0), Argument{false}},
            {Type{F32, {}}, std::nullopt}};
  EXPECT_TRUE(lower(graph, call).at(0).has_value());
  call.results[1] = Type{I64, {}};
  EXPECT_THAT(refusal(call), HasSubstr("result 1 is used"));
}

TEST_F(Lower, StepsBothDirectionsOfALayerInOneLoopWithOneMatmul) {
  const Extent length = graph.add_symbol({{2, INT64_MAX}, 16});
  const Argument state{std::vector{tensor({2, 3, 6}), tensor({2, 3, 6})}};
  const Argument weights{
      std::vector{tensor({24, 5}), tensor({24, 6}), tensor({24, 5}), tensor({24, 6})}};
  lowered("vitrify.lstm.default",
          {tensor({length, 3, 5}), state, weights, Argument{false}, integer(1), Argument{true}},
          {F32, {length, 3, 12}});
  EXPECT_TRUE(graph.checks().empty());
  ASSERT_EQ(count("loop"), 1);
  for (const Value value : graph.values()) {
    if (const auto* loop = graph[value].as<op::Loop>()) {
      const Graph& body = *loop->body;
      const auto is_matmul = [&](Value inner) { return body[inner].is<op::Matmul>(); };
      EXPECT_EQ(std::ranges::count_if(body.values(), is_matmul), 1);
    }
  }
}

}  // namespace
}  // namespace vitrify::aten

#include "graph/graph.h"

#include <gmock/gmock.h>

#include <cmath>

#include "base/error.h"
#include "graph/build.h"
#include "graph/print.h"
#include "graph/types.h"

namespace vitrify {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class Graphs : public testing::Test {
 protected:
  /// No public function makes a faulty graph, so the verifier's tests reach in.
  Node& tamper_with(Value value) { return const_cast<Node&>(graph[value]); }

  void expect_refusal(const char* reason) {
    EXPECT_THAT([&] { verify(graph); }, ThrowsMessage<Error>(HasSubstr(reason)));
  }

  Graph graph;
  Extent n = graph.add_symbol({{1, INT64_MAX}, 8});
  Value x = graph.add_input({DType::F32, {n, 4}}, {4, 1});
  Value w = graph.add_input({DType::F32, {4}}, {1}, true);
};

TEST_F(Graphs, EqualNodesAreOneNode) {
  const Value sum = build::map(graph, ElementOp::Add, {x, w});
  const int size = graph.size();
  EXPECT_EQ(build::map(graph, ElementOp::Add, {x, w}), sum);
  EXPECT_EQ(build::slice(graph, x, 0, 0, n * 2 - n), x);
  EXPECT_EQ(graph.size(), size);
  EXPECT_EQ(build::constant(graph, DType::F32, NAN), build::constant(graph, DType::F32, NAN));
}

TEST_F(Graphs, NodesThatDifferStayApart) {
  EXPECT_NE(build::map(graph, ElementOp::Sub, {x, w}), build::map(graph, ElementOp::Sub, {w, x}));
  EXPECT_NE(build::constant(graph, DType::F32, 0.0), build::constant(graph, DType::F32, -0.0));
  EXPECT_NE(build::cast(graph, x, DType::F16), build::cast(graph, x, DType::BF16));
  EXPECT_NE(build::slice(graph, x, 1, 0, 2, 1), build::slice(graph, x, 1, 0, 2, 2));
  EXPECT_NE(graph.add_input(graph[w].type, {1}, true), w);
}

TEST_F(Graphs, ShorthandsAddNothingThatChangesNothing) {
  EXPECT_EQ(build::cast(graph, x, DType::F32), x);
  EXPECT_EQ(build::broadcast(graph, x, {n, 4}), x);
  EXPECT_EQ(build::move_axis(graph, x, 1, 1), x);
  EXPECT_EQ(build::pad(graph, x, {0, 0}, {0, 0}, Scalar::real(DType::F32, 1)), x);
  EXPECT_EQ(build::concat(graph, {x}, 0), x);
  EXPECT_EQ(build::reduce(graph, ElementOp::Add, x, {}), x);
}

TEST_F(Graphs, BroadcastsByNumPysRule) {
  const Value column = build::along_axis(graph, w, 0, 3);
  EXPECT_EQ(build::common_shape(graph, {x, column}), (Shape{4, n, 4}));
  EXPECT_THROW(build::common_shape(graph, {x, build::slice(graph, w, 0, 0, 3)}), Error);
  EXPECT_THROW(build::broadcast(graph, x, {4}), Error);
}

TEST_F(Graphs, ARequirementIsProvedRefusedOrChecked) {
  graph.require_less_equal(1, n, "proved");
  EXPECT_THAT([&] { graph.require_equal(n, 0, "refused"); },
              ThrowsMessage<Error>(HasSubstr("refused: s0 is not 0")));
  graph.require_less_equal(n, 512, "checked");
  graph.require_less_equal(n + 1, 513, "the same again");
  EXPECT_THAT(graph.checks(), testing::ElementsAre(testing::Pair(512 - n, "checked")));
  EXPECT_EQ(graph.with_same_sizes().checks(), graph.checks());
  EXPECT_EQ(graph.with_same_sizes().estimate(n * 4), 32);
}

TEST_F(Graphs, RefusesMalformedEnds) {
  EXPECT_THROW(graph.add_symbol({{2, 4}, 5}), Error);
  EXPECT_THROW(graph.add_input({DType::F32, {2}}, {}), Error);
  EXPECT_THROW(graph.add_input({DType::F32, {-2}}, {1}), Error);
  EXPECT_THROW(graph.add_output(x, {1}), Error);
  EXPECT_THROW(graph.add_output(Value{graph.size()}, {}), Error);
}

TEST_F(Graphs, Prints) {
  const Value scaled = build::map(graph, ElementOp::Mul, {x, w});
  graph.add_output(build::reduce(graph, ElementOp::Max, scaled, {1}), {1, 1});
  graph.require_less_equal(n, 64, "a limit");
  EXPECT_EQ(to_string(graph), R"(symbol s0 in [1, inf], typically 8
check -s0 + 64 >= 0: a limit
%0: float32[s0, 4] = input(0) strides [4, 1]
%1: float32[4] = input(1) strides [1] weight
%2: float32[1, 4] = reshape(%1, [1, 4])
%3: float32[s0, 4] = broadcast(%2, [s0, 4])
%4: float32[s0, 4] = mul(%0, %3)
%5: float32[s0, 1] = reduce(%4, max, [1])
output %5 strides [1, 1]
)");
}

TEST_F(Graphs, TheVerifierFindsEachKindOfFault) {
  const Value first = build::map(graph, ElementOp::Exp, {x});
  const Value second = build::map(graph, ElementOp::Exp, {first});
  EXPECT_NO_THROW(verify(graph));
  const Node sound = graph[second];

  tamper_with(second).type.dtype = DType::F64;
  expect_refusal("wrong type");
  tamper_with(second) = graph[first];
  expect_refusal("repeats");
  tamper_with(second).operands = {second};
  expect_refusal("not yet defined");
  tamper_with(second) = sound;
  graph.add(op::Input{7, {DType::F32, {}}});
  expect_refusal("not among the graph's inputs");
}

}  // namespace
}  // namespace vitrify

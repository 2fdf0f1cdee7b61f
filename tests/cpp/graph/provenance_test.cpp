#include <gmock/gmock.h>

#include "graph/rewrite.h"
#include "graph/views.h"
#include "sketch.h"

namespace vitrify {
namespace {

using testing::ElementsAre;

const Provenance& provenance_of_output(const Graph& graph) {
  return graph.provenance(without_views(graph, graph.outputs().front().value));
}

TEST(Provenance, SurvivesRenumberingAndExpansion) {
  Sketch g;
  const Value x = g.input({4});
  g.map(ElementOp::Exp, {x});
  const Value result = g.tanh(x);
  g.output(result);
  const Graph expanded =
      Rewriter::run(g, [&](Rewriter& rewriter, Value value) -> std::optional<Value> {
        if (value != result) return std::nullopt;
        const Value first = build::map(rewriter.graph(), ElementOp::Neg, rewriter.operands(value));
        return build::map(rewriter.graph(), ElementOp::Exp, {first});
      });
  EXPECT_THAT(provenance_of_output(prune(g)), ElementsAre(result.index));
  EXPECT_THAT(provenance_of_output(expanded), ElementsAre(result.index));
  EXPECT_THAT(expanded.provenance(result_of(expanded).operands[0]), ElementsAre(result.index));
}

TEST(Provenance, GoesToTheNodeThatAbsorbsWorkButNotFromViews) {
  Sketch g;
  const Value x = g.input({4, 2});
  const Value inner = g.tanh(x);
  const Value outer = g.map(ElementOp::Exp, {g.transpose(inner)});
  g.output(outer);
  const Graph fused =
      Rewriter::run(g, [&](Rewriter& rewriter, Value value) -> std::optional<Value> {
        if (value != outer) return std::nullopt;
        const Value both = build::map(rewriter.graph(), ElementOp::Neg, {rewriter(x)});
        return build::permute(rewriter.graph(), both, {1, 0});
      });
  EXPECT_THAT(provenance_of_output(fused), ElementsAre(inner.index, outer.index));
}

TEST(Provenance, ChangesNeitherNumberingNorText) {
  Sketch g;
  const Value x = g.input({4});
  const Value first = g.tanh(x);
  g.output(first);
  const std::string text = to_string(g);
  g.stamp_with(Provenance{7});
  EXPECT_EQ(g.tanh(x), first);
  g.credit(first, {9});
  EXPECT_EQ(to_string(g), text);
}

}  // namespace
}  // namespace vitrify

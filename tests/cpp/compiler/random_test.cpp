// Random graphs of primitives, on every row of the processor table in turn. They reach what PyTorch
// never sends: symbols that are 0 or 1, and far from their hints.
//
// VITRIFY_RANDOM_GRAPHS says which seeds to run: a count such as 5000, or a range such as 12:13.

#include <cstdlib>

#include "base/error.h"
#include "random_graph.h"
#include "trial.h"

namespace vitrify {
namespace {

constexpr int quick_graphs = 200;
/// Beyond this, an error in one node can outgrow the tolerance in the next.
constexpr double largest_magnitude = 100;

std::pair<int, int> seeds() {
  const char* setting = std::getenv("VITRIFY_RANDOM_GRAPHS");
  if (setting == nullptr) return {0, quick_graphs};
  const std::string text = setting;
  const size_t colon = text.find(':');
  if (colon == std::string::npos) return {0, std::stoi(text)};
  return {std::stoi(text), std::stoi(text.substr(colon + 1))};
}

TEST(RandomGraphs, GiveTheAnswersOfTheReference) {
  const std::vector<NamedTarget> targets = float_targets();
  const auto [first, end] = seeds();
  int trials = 0;
  for (int seed = first; seed < end; ++seed) {
    // Printed ahead, in case the graph kills the process.
    fmt::print(stderr, "{}{}", seed, seed + 1 < end ? ' ' : '\n');
    RandomGraph generator(seed);
    const Graph& graph = generator.graph;
    const auto& [name, target] = targets[seed % targets.size()];
    SCOPED_TRACE(fmt::format("seed {} on {}\n{}", seed, name, to_string(graph)));
    try {
      const Compiled compiled = compile(graph, target, {.freeze = seed % 7 != 0});
      for (int call = 0; call < (graph.symbols().empty() ? 1 : 4); ++call) {
        const Integers sizes = call == 0 ? graph.hints() : generator.draw_sizes();
        if (!RandomGraph::fits(graph, sizes)) continue;
        const Trial trial(graph, sizes);
        if (!trial.is_finite() || trial.largest() > largest_magnitude) continue;
        EXPECT_TRUE(trial.passes(*compiled.program));
        ++trials;
      }
    } catch (const Error& error) {
      ADD_FAILURE() << error.what();
    }
  }
  fmt::print(stderr, "{} calls were compared\n", trials);
  EXPECT_GT(trials, (end - first) / 2);
}

}  // namespace
}  // namespace vitrify

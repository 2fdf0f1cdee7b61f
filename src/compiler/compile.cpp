#include "compiler/compile.h"

#include <algorithm>
#include <array>
#include <chrono>

#include "base/error.h"
#include "base/text.h"
#include "compiler/routines.h"
#include "compiler/tuner.h"
#include "graph/print.h"
#include "graph/rewrite.h"
#include "graph/types.h"
#include "passes/fold_scales.h"
#include "passes/fuse_attention.h"
#include "passes/join_projections.h"
#include "passes/round_to_bfloat16.h"
#include "passes/simplify.h"
#include "plan/algorithms.h"
#include "plan/hoist.h"
#include "plan/regions.h"
#include "plan/untangle.h"
#include "runtime/interruption.h"

namespace vitrify {
namespace {

constexpr std::array<std::string_view, 6> pass_names{
    "simplify", "fuse_attention", "fold_scales", "join_projections", "winograd", "fuse"};

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

bool is_enabled(const CompileOptions& options, std::string_view pass) {
  return std::ranges::count(options.disabled_passes, pass) == 0;
}

/// Every rewrite of a graph, in order.
plan::Hoisted optimize(const Graph& source, const Target& target, const CompileOptions& options,
                       Tuner& tuner, bool is_region) {
  const auto enabled = [&](std::string_view pass) { return is_enabled(options, pass); };
  Graph graph;
  const auto advance = [&](std::string_view stage, Graph next) {
    graph = std::move(next);
    if (options.observer && !is_region) options.observer(stage, to_string(graph));
    verify(graph);
    runtime::allow_interruption();
  };

  advance("input", prune(source));
  // First, so that the other passes find a layer's users behind one view at most.
  if (enabled("simplify")) advance("simplify", passes::simplify(graph));
  // Before anything composes the indices of views.
  advance("untangle", plan::untangle(graph));
  if (enabled("fuse_attention")) advance("fuse_attention", passes::fuse_attention(graph));
  // These two move work to the weights, which pays only if it is then done once. Folding comes
  // first: a layer with a scale after it would be kept apart for the sake of its epilogue.
  if (options.freeze && enabled("fold_scales")) advance("fold_scales", passes::fold_scales(graph));
  if (options.freeze && enabled("join_projections")) {
    advance("join_projections", passes::join_projections(graph));
  }
  // From here on the graph belongs to one processor. Packing must exist before it can be hoisted.
  if (options.allow_bfloat16 && target.isa.has_bfloat16_dot) {
    advance("round_to_bfloat16", passes::round_to_bfloat16(graph));
  }
  const bool may_grow = options.freeze && enabled("winograd");
  plan::ConvolutionTimer timer;
  if (options.tuning_threads > 0) timer = std::bind_front(&Tuner::time_convolution, &tuner);
  advance("algorithms", plan::choose_algorithms(graph, target,
                                                may_grow ? options.extra_weight_memory : 0, timer));
  // Work on weights within a region moves out of it, to be hoisted with the rest.
  const auto optimize_region = [&](const Graph& region) {
    return optimize(region, target, options, tuner, true);
  };
  if (plan::has_regions(graph))
    advance("regions", plan::optimize_regions(graph, options.freeze, optimize_region));
  plan::Hoisted hoisted =
      options.freeze || is_region ? plan::hoist(graph, is_region) : plan::Hoisted{graph, {}};
  advance("hoist", hoisted.graph);
  return hoisted;
}

/// A recipe's plan. Layers of one shape share it.
struct PlannedRecipe {
  const Graph* graph;
  plan::Plan plan;
  std::shared_ptr<const runtime::Executable> executable;
};

/// Turns the main graph and its recipes into a program.
Compiled assemble(const Graph& source, const plan::Hoisted& hoisted, const Target& target,
                  const CompileOptions& options, Tuner& tuner) {
  const bool fusion = is_enabled(options, "fuse");
  Routines routines;
  plan::Plan main = plan::make_plan(hoisted.graph, target, fusion);
  if (options.tuning_threads > 0) tuner.tune(hoisted.graph, main);
  routines.request(main);
  if (options.observer) options.observer("plan", to_string(main));

  std::map<Digest, PlannedRecipe> recipes;
  std::vector<runtime::Preparation> preparations;
  std::string listing;
  for (const auto& [graph, sources] : hoisted.recipes) {
    runtime::allow_interruption();
    const std::string text = to_string(graph);
    const Digest key = digest(text);
    if (!recipes.contains(key)) {
      recipes[key] = {&graph, plan::make_plan(graph, target, fusion), nullptr};
      routines.request(recipes[key].plan);
      if (options.observer) listing += text + to_string(recipes[key].plan) + '\n';
    }
    const Type& type = graph[graph.outputs().front().value].type;
    const int64_t bytes = product(type.shape).evaluate({}) * size_in_bytes(type.dtype);
    preparations.push_back({key, nullptr, sources, bytes});
  }
  if (options.observer) options.observer("prepare", listing);

  const Clock::time_point start = Clock::now();
  routines.build(target, options);
  const double generating_seconds = seconds_since(start);
  const auto link = [&](const Graph& graph, const plan::Plan& plan) {
    return std::make_shared<const runtime::Executable>(graph, plan,
                                                       std::bind_front(&Routines::of, &routines));
  };
  for (auto& [key, recipe] : recipes) recipe.executable = link(*recipe.graph, recipe.plan);
  for (runtime::Preparation& each : preparations) each.executable = recipes[each.recipe].executable;
  const auto executable = link(hoisted.graph, main);
  const CompileReport report{.steps = static_cast<int>(main.steps.size()),
                             .kernels = routines.distinct(),
                             .kernels_compiled = routines.compiled(),
                             .alternatives_timed = tuner.timed(),
                             .prepared_weights = static_cast<int>(preparations.size()),
                             .arena_bytes = executable->arena_bytes(source.hints()),
                             .generating_seconds = generating_seconds};
  return {std::make_shared<runtime::Program>(source, executable, std::move(preparations)), report,
          std::make_shared<Blueprint>(hoisted.graph, std::move(main), target)};
}

}  // namespace

std::span<const std::string_view> optional_passes() { return pass_names; }

Compiled compile(const Graph& source, const Target& target, const CompileOptions& options) {
  const Clock::time_point start = Clock::now();
  for (const std::string& pass : options.disabled_passes) {
    require(std::ranges::count(pass_names, pass) > 0, "there is no pass '{}'; did you mean '{}'?",
            pass, nearest(pass, pass_names));
  }
  Tuner tuner(target, options.tuning_threads);
  const plan::Hoisted hoisted = optimize(source, target, options, tuner, /*is_region=*/false);
  const double rewriting_seconds = seconds_since(start);
  Compiled compiled = assemble(source, hoisted, target, options, tuner);
  compiled.report.rewriting_seconds = rewriting_seconds;
  compiled.report.seconds = seconds_since(start);
  return compiled;
}

}  // namespace vitrify

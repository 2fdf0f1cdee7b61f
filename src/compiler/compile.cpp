#include "compiler/compile.h"

#include <algorithm>
#include <array>
#include <chrono>

#include "base/error.h"
#include "base/interruption.h"
#include "base/text.h"
#include "compiler/kernel_table.h"
#include "compiler/tuner.h"
#include "cpu/emit/generate.h"
#include "cpu/schedule/schedule.h"
#include "cpu/select/algorithms.h"
#include "cuda/emit/generate.h"
#include "cuda/schedule/schedule.h"
#include "cuda/select/algorithms.h"
#include "graph/print.h"
#include "graph/rewrite.h"
#include "graph/types.h"
#include "passes/cut_view_chains.h"
#include "passes/fold_scales.h"
#include "passes/fuse_attention.h"
#include "passes/hoist.h"
#include "passes/join_projections.h"
#include "passes/regions.h"
#include "passes/round_to_bfloat16.h"
#include "passes/simplify.h"
#include "passes/simplify_masks.h"

namespace vitrify {
namespace {

constexpr std::array<std::string_view, 7> pass_names{
    "simplify_masks", "simplify", "fuse_attention", "fold_scales", "join_projections",
    "winograd",       "fuse"};

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

bool is_enabled(const CompileOptions& options, std::string_view pass) {
  return std::ranges::count(options.disabled_passes, pass) == 0;
}

/// Takes the graph on to a named stage.
using Advance = std::function<void(std::string_view stage, Graph next)>;

// What each target does at the points where the pipeline leaves it a choice.

struct ForCpu {
  using Scheduled = cpu::ScheduledKernel;
  /// Folding into 16-bit weights would round them again, which eager does not.
  static constexpr bool folds_into_halves = false;

  void select(const Graph& graph, const Advance& advance) {
    if (options.allow_bfloat16 && target.fastest(DType::BF16)) {
      advance("round_to_bfloat16", passes::round_to_bfloat16(graph));
    }
    const bool may_grow = options.freeze && is_enabled(options, "winograd");
    cpu::ConvolutionTimer timer;
    if (options.tuning_threads > 0) timer = std::bind_front(&Tuner::time_convolution, &tuner);
    advance("algorithms",
            choose_algorithms(graph, target, may_grow ? options.extra_weight_memory : 0, timer,
                              options.quantize_attention));
  }
  void tune(const Graph& graph, cpu::Plan& plan) {
    if (options.tuning_threads > 0) tuner.tune(graph, plan);
  }
  int timed() const { return tuner.timed(); }
  static std::string_view arithmetic() { return ""; }

  const cpu::Target& target;
  const CompileOptions& options;
  Tuner tuner{target, options.tuning_threads};
};

struct ForCuda {
  using Scheduled = cuda::ScheduledKernel;
  static constexpr bool folds_into_halves = true;

  void select(const Graph& graph, const Advance& advance) const {
    advance("algorithms", choose_algorithms(graph, target, options.referee));
  }
  static void tune(const Graph& /*graph*/, cuda::Plan& /*plan*/) {}
  static int timed() { return 0; }
  /// All of the target that could change the value of a prepared weight.
  std::string arithmetic() const {
    return fmt::format("{} {} {}", target.tf32_matmul, target.tf32_convolution, target.capability);
  }

  const cuda::Target& target;
  const CompileOptions& options;
};

/// Every rewrite of a graph, in order.
template <typename For>
passes::Hoisted optimize(const Graph& source, For& choices, bool is_region) {
  const CompileOptions& options = choices.options;
  const auto enabled = [&](std::string_view pass) { return is_enabled(options, pass); };
  Graph graph;
  const Advance advance = [&](std::string_view stage, Graph next) {
    graph = std::move(next);
    if (options.observer && !is_region) options.observer(stage, to_string(graph));
    verify(graph);
    allow_interruption();
  };

  advance("input", prune(source));
  // Before `simplify`, which then computes what is left of a mask once for all queries.
  if (enabled("simplify_masks")) advance("simplify_masks", passes::simplify_masks(graph));
  // Early, so that the other passes find a layer's users behind one view at most.
  if (enabled("simplify")) advance("simplify", passes::simplify(graph));
  // Before anything composes the indices of views.
  advance("cut_view_chains", passes::cut_view_chains(graph));
  if (enabled("fuse_attention")) advance("fuse_attention", passes::fuse_attention(graph));
  // These two move work to the weights, which pays only if it is then done once. Folding comes
  // first: a layer with a scale after it would be kept apart for the sake of its epilogue.
  if (options.freeze && enabled("fold_scales")) {
    advance("fold_scales", passes::fold_scales(graph, For::folds_into_halves));
  }
  if (options.freeze && enabled("join_projections")) {
    advance("join_projections", passes::join_projections(graph));
  }
  // From here on the graph belongs to one target. Packing must exist before it can be hoisted.
  choices.select(graph, advance);
  // Work on weights within a region moves out of it, to be hoisted with the rest.
  const auto optimize_region = [&](const Graph& region) { return optimize(region, choices, true); };
  if (passes::has_regions(graph)) {
    advance("regions", passes::optimize_regions(graph, options.freeze, optimize_region));
  }
  passes::Hoisted hoisted =
      options.freeze || is_region ? passes::hoist(graph, is_region) : passes::Hoisted{graph, {}};
  advance("hoist", hoisted.graph);
  return hoisted;
}

/// Turns the main graph and its weight transforms into a program.
template <typename For>
Compiled assemble(const Graph& source, const passes::Hoisted& hoisted, For& choices) {
  using Plan = fusion::Plan<typename For::Scheduled>;
  /// Layers of one shape share it.
  struct PlannedTransform {
    const Graph* graph;
    Plan plan;
    std::shared_ptr<const runtime::Executable> executable;
  };
  const CompileOptions& options = choices.options;
  const auto& target = choices.target;
  const bool fuses = is_enabled(options, "fuse");
  KernelTable<typename For::Scheduled> kernels;
  Plan main = make_plan(hoisted.graph, target, fuses);
  choices.tune(hoisted.graph, main);
  kernels.request(main);
  if (options.observer) options.observer("plan", to_string(main));

  std::map<Digest, PlannedTransform> transforms;
  std::vector<runtime::PreparedWeight> weights;
  std::string listing;
  for (const auto& [graph, sources] : hoisted.transforms) {
    allow_interruption();
    const std::string text = to_string(graph);
    const Digest key = digest(text + std::string(choices.arithmetic()));
    if (!transforms.contains(key)) {
      transforms[key] = {&graph, make_plan(graph, target, fuses), nullptr};
      kernels.request(transforms[key].plan);
      if (options.observer) listing += text + to_string(transforms[key].plan) + '\n';
    }
    const Type& type = graph[graph.outputs().front().value].type;
    const int64_t bytes = product(type.shape).evaluate({}) * size_in_bytes(type.dtype);
    weights.push_back({key, nullptr, sources, bytes});
  }
  if (options.observer) options.observer("prepare", listing);

  const Clock::time_point start = Clock::now();
  kernels.build(target, options);
  const double generating_seconds = seconds_since(start);
  for (auto& [key, each] : transforms) each.executable = kernels.link(*each.graph, each.plan);
  for (runtime::PreparedWeight& each : weights)
    each.executable = transforms[each.transform].executable;
  const auto executable = kernels.link(hoisted.graph, main);
  const CompileReport report{.steps = static_cast<int>(main.steps.size()),
                             .kernels = kernels.distinct(),
                             .kernels_emitted = kernels.emitted(),
                             .kernels_compiled = kernels.compiled(),
                             .alternatives_timed = choices.timed(),
                             .prepared_weights = static_cast<int>(weights.size()),
                             .arena_bytes = executable->arena_bytes(source.hints()),
                             .generating_seconds = generating_seconds};
  using Description = PlanDescriptionFor<typename For::Scheduled, std::decay_t<decltype(target)>>;
  return {std::make_shared<runtime::Program>(source, executable, std::move(weights)), report,
          std::make_shared<Description>(hoisted.graph, std::move(main), target)};
}

template <typename For>
Compiled run_pipeline(const Graph& source, For choices) {
  const Clock::time_point start = Clock::now();
  for (const std::string& pass : choices.options.disabled_passes) {
    require(std::ranges::count(pass_names, pass) > 0, "there is no pass '{}'; did you mean '{}'?",
            pass, nearest(pass, pass_names));
  }
  const passes::Hoisted hoisted = optimize(source, choices, /*is_region=*/false);
  const double rewriting_seconds = seconds_since(start);
  Compiled compiled = assemble(source, hoisted, choices);
  compiled.report.rewriting_seconds = rewriting_seconds;
  compiled.report.seconds = seconds_since(start);
  return compiled;
}

}  // namespace

std::span<const std::string_view> optional_passes() { return pass_names; }

Compiled compile(const Graph& graph, const cpu::Target& target, const CompileOptions& options) {
  return run_pipeline(graph, ForCpu{target, options});
}

Compiled compile(const Graph& graph, const cuda::Target& target, const CompileOptions& options) {
  return run_pipeline(graph, ForCuda{target, options});
}

}  // namespace vitrify

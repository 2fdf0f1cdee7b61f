#include "reports.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <list>
#include <utility>

#include "base/disk_cache.h"
#include "bindings.h"
#include "codegen/version.h"
#include "cpu/peaks.h"

namespace vitrify::bindings {
namespace {

struct TimedRun {
  std::shared_ptr<const PlanDescription> description;
  Integers sizes;
  std::vector<runtime::StepTime> times;
};

thread_local std::list<TimedRun>* timed_runs = nullptr;

std::list<TimedRun> call_timed(const nb::callable& function) {
  std::list<TimedRun> runs;
  const auto restore = [outer = std::exchange(timed_runs, &runs)](void*) { timed_runs = outer; };
  std::unique_ptr<void, decltype(restore)> guard(&runs, restore);
  function();
  guard.reset();
  return runs;
}

nb::list time_steps(const nb::callable& function) {
  nb::list steps;
  for (const TimedRun& run : call_timed(function)) {
    for (const runtime::StepTime& step : run.times) {
      steps.append(nb::make_tuple(step.kernel->text, step.tasks,
                                  step.kernel->multiply_adds.evaluate(run.sizes), step.seconds,
                                  step.joins_previous));
    }
  }
  return steps;
}

nb::list time_runs(const nb::callable& function) {
  nb::list runs;
  for (const TimedRun& run : call_timed(function)) {
    nb::list steps;
    for (const runtime::StepTime& step : run.times) {
      steps.append(nb::make_tuple(step.number, step.start, step.seconds));
    }
    runs.append(nb::make_tuple(run.description, run.sizes, steps));
  }
  return runs;
}

}  // namespace

std::vector<runtime::StepTime>* begin_timed_run(
    const std::shared_ptr<const PlanDescription>& description, const Integers& sizes) {
  if (timed_runs == nullptr) return nullptr;
  return &timed_runs->emplace_back(TimedRun{description, sizes}).times;
}

void bind_reports(nb::module_& module) {
  nb::class_<StepDescription>(module, "StepDescription")
      .def_ro("algorithm", &StepDescription::algorithm)
      .def_ro("precision", &StepDescription::precision)
      .def_ro("result", &StepDescription::result)
      .def_ro("provenance", &StepDescription::provenance)
      .def_ro("lead", &StepDescription::lead)
      .def_ro("remarks", &StepDescription::remarks)
      .def_ro("flops", &StepDescription::flops)
      .def_ro("bytes", &StepDescription::bytes)
      .def_ro("weight_bytes", &StepDescription::weight_bytes);

  nb::class_<PlanDescription>(module, "PlanDescription")
      .def("describe", [](const PlanDescription& description,
                          const Integers& sizes) { return description.describe(sizes); })
      .def("ir", &PlanDescription::ir)
      .def("llvm_ir",
           [](const PlanDescription& plan, int kernel) { return plan.generate(kernel).llvm_ir(); })
      .def("assembly", [](const PlanDescription& plan, int kernel) {
        return plan.generate(kernel).assembly();
      });

  module.def("time_steps", &time_steps);
  module.def("time_runs", &time_runs);

  const nb::call_guard<nb::gil_scoped_release> unlocked;
  module.def(
      "measure_peak_flops",
      [](int threads) { return cpu::measure_peak_flops(cpu::host_target(), threads); }, unlocked);
  module.def(
      "measure_bandwidth",
      [](int threads, int64_t bytes) {
        return cpu::measure_bandwidth(cpu::host_target(), threads, bytes);
      },
      unlocked);
  module.def("cache_folder", &disk_cache::location);
  module.def("llvm_version", &codegen::llvm_version);
}

}  // namespace vitrify::bindings

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/disk_cache.h"
#include "bindings.h"
#include "compiler/compile.h"

namespace vitrify::bindings {

void bind_compiler(nb::module_& module) {
  nb::class_<CompileReport>(module, "CompileReport")
      .def_ro("steps", &CompileReport::steps)
      .def_ro("kernels", &CompileReport::kernels)
      .def_ro("kernels_emitted", &CompileReport::kernels_emitted)
      .def_ro("kernels_compiled", &CompileReport::kernels_compiled)
      .def_ro("alternatives_timed", &CompileReport::alternatives_timed)
      .def_ro("prepared_weights", &CompileReport::prepared_weights)
      .def_ro("arena_bytes", &CompileReport::arena_bytes)
      .def_ro("rewriting_seconds", &CompileReport::rewriting_seconds)
      .def_ro("generating_seconds", &CompileReport::generating_seconds)
      .def_ro("seconds", &CompileReport::seconds);

  nb::class_<Compiled>(module, "Compiled").def_prop_ro("report", [](const Compiled& compiled) {
    return compiled.report;
  });

  module.def(
      "compile",
      [](const Graph& graph, bool freeze, std::optional<int64_t> extra_weight_memory,
         std::vector<std::string> disabled_passes, int tuning_threads, bool allow_bfloat16,
         bool quantize_attention, decltype(CompileOptions::observer) observer,
         const std::optional<cuda::Target>& card, const std::optional<std::string>& identity,
         cuda::Referee referee) {
        const cpu::Target target = cpu::host_target();
        const std::string caches =
            fmt::format(" {} {} {}", target.l1_bytes, target.l2_bytes, target.least_tasks());
        const CompileOptions options{
            .freeze = freeze,
            .extra_weight_memory = extra_weight_memory,
            .disabled_passes = std::move(disabled_passes),
            .observer = std::move(observer),
            .tuning_threads = tuning_threads,
            .allow_bfloat16 = allow_bfloat16,
            .quantize_attention = quantize_attention,
            .identity = identity ? std::optional(digest(*identity + caches)) : std::nullopt,
            .referee = std::move(referee)};
        // The observer takes the lock again for as long as it runs.
        const nb::gil_scoped_release unlocked;
        return card ? compile(graph, *card, options) : compile(graph, target, options);
      },
      nb::arg("graph"), nb::arg("freeze"), nb::arg("extra_weight_memory").none(),
      nb::arg("disabled_passes"), nb::arg("tuning_threads"), nb::arg("allow_bfloat16"),
      nb::arg("quantize_attention"), nb::arg("observer").none(), nb::arg("card") = nb::none(),
      nb::arg("identity") = nb::none(), nb::arg("referee") = nb::none());

  module.def("optional_passes", [] {
    const auto names = optional_passes();
    return std::vector(names.begin(), names.end());
  });
  module.def("host_isa", [] { return cpu::host_target().isa.name; });
  module.def("host_instructions", [] {
    std::map<std::string_view, std::string_view> names;
    for (const DType element : {DType::I8, DType::BF16}) {
      if (const auto best = cpu::host_target().fastest(element)) names[name(element)] = best->name;
    }
    return names;
  });

  module.def("recall", [](std::string_view key) -> std::optional<nb::bytes> {
    const std::optional<std::string> found = disk_cache::find(digest(key));
    if (!found) return std::nullopt;
    return nb::bytes(found->data(), found->size());
  });
  module.def("remember", [](std::string_view key, const nb::bytes& data) {
    disk_cache::insert(digest(key), {data.c_str(), data.size()});
  });
  module.def("cache_capacity", &disk_cache::capacity);
  module.def("cache_usage", [] {
    const disk_cache::Usage usage = disk_cache::usage();
    return std::pair(usage.entries, usage.bytes);
  });
  module.def("clear_cache", &disk_cache::clear);
}

}  // namespace vitrify::bindings

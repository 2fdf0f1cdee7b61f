#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.h"
#include "compiler/tuner.h"
#include "passes/fold_scales.h"
#include "passes/quantize.h"
#include "passes/round_to_bfloat16.h"
#include "passes/simplify.h"

namespace vitrify::bindings {
namespace {

using passes::Layer;
using passes::Scheme;
using NamedChoice = std::tuple<std::optional<std::string>, bool, bool>;

/// A GPU's integer products are so quick that scaling each group's sums would take half as long
/// again.
passes::Choice to_choice(const NamedChoice& named, bool is_for_gpu) {
  const auto& [scheme, sparse, is_adjusted] = named;
  return {scheme ? &passes::scheme_named(*scheme) : nullptr, sparse, is_adjusted, is_for_gpu};
}

/// Batch norms are folded first, since encoded weights take no factors.
Graph ready_to_quantize(const Graph& source, bool fold, bool into_halves) {
  const Graph graph = passes::simplify(source);
  const auto convolves = [&](Value value) { return graph[value].is<op::Convolution>(); };
  return fold && std::ranges::any_of(graph.values(), convolves)
             ? passes::fold_scales(graph, into_halves)
             : graph;
}

struct Quantizer {
  Quantizer(const Graph& source, bool fold, bool with_tables, bool for_gpu)
      : graph(ready_to_quantize(source, fold, for_gpu)),
        layers(passes::find_layers(graph, with_tables)),
        is_for_gpu(for_gpu) {}

  Graph quantize(const std::vector<NamedChoice>& named) const {
    std::vector<passes::Choice> choices;
    for (const NamedChoice& each : named) choices.push_back(to_choice(each, is_for_gpu));
    return passes::quantize(graph, layers, choices);
  }

  /// The layers of a family alone, under each choice.
  std::vector<Graph> variants(int family, const std::vector<NamedChoice>& named) const {
    const Graph alone = passes::isolate_family(layers, family);
    const passes::Layers members = passes::find_layers(alone);
    std::vector<Graph> graphs;
    for (const NamedChoice& each : named) {
      graphs.push_back(passes::quantize(
          alone, members, std::vector(members.all.size(), to_choice(each, is_for_gpu))));
    }
    return graphs;
  }

  std::vector<double> time(int family, const std::vector<NamedChoice>& named, int threads,
                           bool allow_bfloat16) const {
    const cpu::Target target = cpu::host_target();
    std::vector<Graph> graphs = variants(family, named);
    if (allow_bfloat16 && target.fastest(DType::BF16)) {
      for (Graph& each : graphs) each = passes::round_to_bfloat16(each);
    }
    return Tuner(target, threads).time_graphs(graphs);
  }

  Graph graph;
  passes::Layers layers;
  bool is_for_gpu;
};

}  // namespace

void bind_quantization(nb::module_& module) {
  nb::class_<Scheme>(module, "Scheme")
      .def_ro("name", &Scheme::name)
      .def_ro("group", &Scheme::group)
      .def_prop_ro("is_static", &Scheme::is_static)
      .def_prop_ro("allows_sparsity", &Scheme::allows_sparsity)
      .def_prop_ro("covers_convolutions", &Scheme::covers_convolutions);
  module.def("schemes",
             [] { return std::vector(passes::schemes().begin(), passes::schemes().end()); });

  nb::class_<Layer>(module, "Layer")
      .def_ro("source", &Layer::source)
      .def_ro("family", &Layer::family)
      .def_ro("is_convolution", &Layer::is_convolution)
      .def_ro("is_thin", &Layer::is_thin)
      .def_ro("is_depthwise", &Layer::is_depthwise)
      .def_ro("is_table", &Layer::is_table)
      .def_prop_ro("can_be_observed", &Layer::can_be_observed)
      .def_prop_ro("can_be_adjusted", &Layer::can_be_adjusted)
      .def_prop_ro("is_nested", &Layer::is_nested)
      .def_ro("channels", &Layer::channels)
      .def_ro("rows", &Layer::rows)
      .def_ro("depth", &Layer::depth)
      .def_ro("columns", &Layer::columns);

  using Ref = const Quantizer&;
  nb::class_<Quantizer>(module, "Quantizer")
      .def(nb::init<const Graph&, bool, bool, bool>(), nb::arg("graph"), nb::arg("fold_scales"),
           nb::arg("with_tables") = false, nb::arg("for_gpu") = false)
      .def("layers", [](Ref self) { return self.layers.all; })
      .def("origin",
           [](Ref self, const Layer& layer) {
             return self.graph.provenance({layer.path.front()}).front();
           })
      .def("quantize", &Quantizer::quantize)
      .def("observe",
           [](Ref self, bool with_activations) {
             return passes::observe(self.graph, self.layers, with_activations);
           })
      .def("describe_rounding",
           [](Ref self, int layer, std::string_view scheme) {
             return passes::describe_rounding(self.graph, self.layers, layer,
                                              passes::scheme_named(scheme));
           })
      .def("check_pruning", [](Ref self) { return passes::check_pruning(self.graph, self.layers); })
      .def("variants", &Quantizer::variants)
      .def("time", &Quantizer::time, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace vitrify::bindings

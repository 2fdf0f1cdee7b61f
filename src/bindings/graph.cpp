#include "graph/graph.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "aten/lower.h"
#include "base/error.h"
#include "base/extent_codec.h"
#include "bindings.h"
#include "graph/build.h"
#include "graph/print.h"
#include "graph/regions.h"

namespace vitrify::bindings {
namespace {

using TypePair = std::pair<DType, Shape>;

aten::Argument to_argument(nb::handle object) {
  if (object.is_none()) return {};
  if (nb::isinstance<Value>(object)) return {nb::cast<Value>(object)};
  if (nb::isinstance<nb::bool_>(object)) return {nb::cast<bool>(object)};
  if (nb::isinstance<nb::int_>(object)) {
    int64_t number = 0;
    if (!nb::try_cast(object, number)) fail(ErrorKind::Unsupported, "an integer exceeds 64 bits");
    return {Extent(number)};
  }
  if (nb::isinstance<nb::float_>(object)) return {nb::cast<double>(object)};
  if (nb::isinstance<nb::str>(object)) return {nb::cast<std::string>(object)};
  if (nb::isinstance<Extent>(object)) return {nb::cast<Extent>(object)};
  if (nb::isinstance<nb::list>(object)) {
    std::vector<aten::Argument> items;
    for (const nb::handle item : object) items.push_back(to_argument(item));
    return {std::move(items)};
  }
  return {nb::cast<DType>(object)};
}

std::vector<std::optional<Value>> lower(Graph& graph, std::string name, const nb::list& arguments,
                                        const std::vector<std::optional<TypePair>>& results) {
  aten::Call call{.name = std::move(name)};
  for (const nb::handle argument : arguments) call.arguments.push_back(to_argument(argument));
  for (const auto& result : results) {
    call.results.push_back(result ? std::optional(Type{result->first, result->second})
                                  : std::nullopt);
  }
  return aten::lower(graph, call);
}

void bind_extent(nb::module_& module) {
  using Ref = const Extent&;
  nb::class_<Extent>(module, "Extent")
      .def(nb::init_implicit<int64_t>())
      .def("__add__", [](Ref a, Ref b) { return a + b; })
      .def("__mul__", [](Ref a, Ref b) { return a * b; })
      .def("__floordiv__", [](Ref a, Ref b) { return floor_div(a, b); })
      .def("__mod__", [](Ref a, Ref b) { return mod(a, b); })
      .def("__neg__", [](Ref a) { return -a; })
      .def("max", [](Ref a, Ref b) { return max(a, b); })
      .def("min", [](Ref a, Ref b) { return min(a, b); })
      .def("with_symbols",
           [](Ref a, const std::map<int, int64_t>& values) {
             return a.substitute([&](const Atom& atom) {
               const bool is_given = atom.kind == Atom::Kind::Symbol && values.contains(atom.id);
               return is_given ? std::optional<Extent>(values.at(atom.id)) : std::nullopt;
             });
           })
      .def("bounds", [](Ref a) { return std::pair(a.range().low, a.range().high); })
      .def("__getstate__",
           [](Ref a) {
             Integers numbers;
             encode(a, numbers);
             return numbers;
           })
      .def("__setstate__",
           [](Extent& blank, const Integers& state) {
             std::span<const int64_t> numbers = state;
             new (&blank) Extent(decode_extent(numbers));
           })
      .def("__repr__", &Extent::to_string);
}

}  // namespace

void bind_graph(nb::module_& module) {
  bind_extent(module);

  nb::enum_<DType> dtypes(module, "DType");
  for (int index = 0; index <= static_cast<int>(DType::F64); ++index) {
    const auto dtype = static_cast<DType>(index);
    dtypes.value(std::string(name(dtype)).c_str(), dtype);
  }

  nb::class_<Value>(module, "Value")
      .def(
          "__eq__", [](Value a, Value b) { return a == b; }, nb::is_operator())
      .def("__getstate__", [](Value value) { return std::vector{value.index}; })
      .def("__setstate__",
           [](Value& blank, const std::vector<decltype(Value::index)>& state) {
             new (&blank) Value{state.at(0)};
           })
      .def("__hash__", [](Value value) { return value.index; });

  nb::class_<Graph>(module, "Graph")
      .def(nb::init<>())
      .def("add_symbol", [](Graph& graph, int64_t low, int64_t high,
                            int64_t hint) { return graph.add_symbol({{low, high}, hint}); })
      .def("add_input",
           [](Graph& graph, const TypePair& type, const Shape& strides, bool is_weight) {
             return graph.add_input({type.first, type.second}, strides, is_weight);
           })
      .def("row_major_strides",
           [](const Graph& graph, Value value) { return row_major_strides(graph.shape(value)); })
      .def("add_output", &Graph::add_output)
      .def("add_update", &Graph::add_update)
      .def("require_less_equal", &Graph::require_less_equal)
      .def("parameter",
           [](Graph& graph, const TypePair& type) {
             return build::parameter(graph, {type.first, type.second});
           })
      .def("branch", &build::branch)
      .def("loop", &build::loop)
      .def("cast", &build::cast)
      .def("size", &Graph::size)
      .def("lower", &lower)
      .def("__str__", [](const Graph& graph) { return to_string(graph); });

  module.def("supported_operations", &aten::supported_operations);
}

}  // namespace vitrify::bindings

#include "deploy/model.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/error.h"
#include "bindings.h"
#include "cpu/device/parallel.h"
#include "deploy/finish.h"
#include "deploy/overlap.h"
#include "graph/rows.h"

namespace vitrify::bindings {
namespace {

using deploy::Model;
using deploy::Port;
using file::Archive;
using file::Array;
using file::View;
using Names = std::vector<std::string>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

nb::bytes to_bytes(std::span<const file::Bytes> pieces) {
  size_t size = 0;
  for (const file::Bytes& piece : pieces) size += piece.size();
  auto bytes = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, static_cast<ssize_t>(size)));
  if (!bytes) throw nb::python_error();
  char* next = PyBytes_AsString(bytes.ptr());
  for (const file::Bytes& piece : pieces) next += piece.text().copy(next, piece.size());
  return bytes;
}

void bind_tensors(nb::module_& module) {
  nb::class_<View>(module, "View")
      .def(
          "__init__",
          [](View* self, DType dtype, Integers shape, Integers strides, uintptr_t address,
             nb::handle /*owner*/) {
            new (self) View{dtype, std::move(shape), std::move(strides), pointer(address)};
          },
          nb::keep_alive<1, 6>());

  nb::class_<Array>(module, "Array")
      .def_ro("dtype", &Array::dtype)
      .def_ro("shape", &Array::shape)
      .def("tobytes", [](const Array& array) { return to_bytes({&array.bytes, 1}); });

  nb::class_<Port>(module, "Port")
      .def_ro("name", &Port::name)
      .def_prop_ro("dtype", [](const Port& port) { return port.type.dtype; })
      .def_ro("min_shape", &Port::min_shape)
      .def_ro("opt_shape", &Port::opt_shape)
      .def_ro("max_shape", &Port::max_shape)
      .def_ro("dimensions", &Port::dimensions)
      .def_ro("is_written", &Port::is_written);
}

void make_archive(Archive* self, const Graph& graph, Names symbols, Names inputs, Names outputs,
                  const deploy::NamedViews& tensors, std::map<std::string, std::string> aliases,
                  std::string structure, bool freeze, std::optional<int64_t> extra_weight_memory,
                  Names disabled_passes, bool max_autotune, bool allow_bfloat16,
                  bool quantize_attention) {
  Archive draft{.graph = graph,
                .symbols = std::move(symbols),
                .inputs = std::move(inputs),
                .outputs = std::move(outputs),
                .aliases = std::move(aliases),
                .settings = {freeze, extra_weight_memory, std::move(disabled_passes), max_autotune,
                             allow_bfloat16, quantize_attention},
                .structure = std::move(structure)};
  for (const auto& [name, view] : tensors) draft.tensors.emplace(name, Array::borrow(view));
  new (self) Archive(deploy::finish(std::move(draft), cpu::available_threads()));
}

void bind_archive(nb::module_& module) {
  nb::class_<Archive>(module, "Archive")
      .def("__init__", &make_archive, Unlocked(), nb::arg("graph"), nb::kw_only(),
           nb::arg("symbols"), nb::arg("inputs"), nb::arg("outputs"), nb::arg("tensors"),
           nb::arg("aliases"), nb::arg("structure"), nb::arg("freeze"),
           nb::arg("extra_weight_memory").none(), nb::arg("disabled_passes"),
           nb::arg("max_autotune"), nb::arg("allow_bfloat16"),
           nb::arg("quantize_attention") = false)
      .def_static("open", &deploy::open, Unlocked())
      .def_static("from_bytes",
                  [](const nb::bytes& data) {
                    const std::string_view text(data.c_str(), data.size());
                    const nb::gil_scoped_release unlocked;
                    return file::read_archive(file::Bytes::copy(text));
                  })
      .def(
          "save",
          [](const Archive& archive, const std::filesystem::path& path) {
            file::write_atomically(path, file::write_archive(archive));
          },
          Unlocked())
      .def("to_bytes",
           [](const Archive& archive) { return to_bytes(file::write_archive(archive)); })
      .def("keeps_rows_apart", [](const Archive& self) { return keeps_rows_apart(self.graph); })
      .def_ro("structure", &Archive::structure);
}

}  // namespace

void bind_model(nb::module_& module) {
  bind_tensors(module);
  bind_archive(module);

  using Ref = const Model&;
  using Views = const std::vector<View>&;
  nb::class_<Model>(module, "Model")
      .def(nb::init<Archive, int>(), Unlocked())
      .def_prop_ro("inputs", [](Ref self) { return self.signature().inputs(); })
      .def_prop_ro("outputs", [](Ref self) { return self.signature().outputs(); })
      .def_prop_ro("report", [](Ref self) { return self.report(); })
      .def_prop_ro("prepared_bytes", &Model::prepared_bytes)
      .def("output_shapes",
           [](Ref self, Views inputs) {
             const Integers sizes = self.signature().bind(inputs);
             deploy::require_apart(self.signature(), inputs);
             std::vector<Integers> shapes;
             while (shapes.size() < self.signature().outputs().size()) {
               shapes.push_back(self.signature().output_shape(shapes.size(), sizes));
             }
             return shapes;
           })
      .def(
          "run",
          [](Model& self, Views inputs, Views outputs, int threads) {
            self.run(inputs, outputs, threads);
          },
          Unlocked())
      .def("refittable",
           [](Ref self) {
             std::map<std::string, std::pair<DType, Integers>> types;
             for (const auto& [name, type] : self.refittable()) {
               types[name] = {type.dtype, file::evaluate(type.shape, {})};
             }
             return types;
           })
      .def("refit", &Model::refit, Unlocked())
      .def("state", &Model::state, Unlocked())
      .def("reset_state", &Model::reset_state, Unlocked())
      .def("archive", &Model::archive, Unlocked());
}

}  // namespace vitrify::bindings

#include "deploy/model.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "base/error.h"
#include "bindings.h"
#include "cpu/device/parallel.h"
#include "deploy/combine.h"
#include "deploy/conditions.h"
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
          nb::keep_alive<1, 6>())
      .def_ro("shape", &View::shape)
      .def_ro("strides", &View::strides);

  nb::class_<Array>(module, "Array")
      .def_ro("dtype", &Array::dtype)
      .def_ro("shape", &Array::shape)
      .def("view", &Array::view, nb::keep_alive<0, 1>())
      .def("copy_to",
           [](const Array& array, const View& to) { file::copy_elements(array.view(), to); })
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
                  bool quantize_attention, std::vector<int> measured,
                  std::optional<std::string> random) {
  Archive draft{.aliases = std::move(aliases)};
  draft.entries.push_back({.graph = graph,
                           .symbols = std::move(symbols),
                           .inputs = std::move(inputs),
                           .outputs = std::move(outputs),
                           .measured = std::move(measured),
                           .random = std::move(random),
                           .settings = {freeze, extra_weight_memory, std::move(disabled_passes),
                                        max_autotune, allow_bfloat16, quantize_attention},
                           .structure = std::move(structure)});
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
           nb::arg("quantize_attention") = false, nb::arg("measured") = std::vector<int>(),
           nb::arg("random") = nb::none())
      .def_static(
          "open", [](const std::filesystem::path& path) { return deploy::open(path); }, Unlocked())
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
      .def(
          "only",
          [](Archive self, size_t entry, std::string name,
             const std::map<std::string, int64_t>& sizes) {
            self.entries = {file::with_fixed_sizes(self.entries.at(entry), sizes)};
            self.entries[0].name = std::move(name);
            return self;
          },
          Unlocked())
      .def("with_file",
           [](Archive self, const std::string& name, const nb::bytes& data) {
             self.files[name] = file::Bytes::copy({data.c_str(), data.size()});
             return self;
           })
      .def_static(
          "combine", [](const std::vector<Archive>& parts) { return deploy::combine(parts); },
          Unlocked());
}

}  // namespace

void bind_model(nb::module_& module) {
  bind_tensors(module);
  bind_dlpack(module);
  bind_archive(module);
  module.def("describe_suitable", [](int64_t given, int64_t low, int64_t high,
                                     const std::function<bool(int64_t)>& suits) {
    return deploy::describe_suitable(given, {low, high}, suits);
  });

  using Ref = const Model&;
  using Views = const std::vector<View>&;
  nb::class_<Model>(module, "Model")
      .def(nb::init<Archive, int, std::string_view, bool>(), Unlocked(), nb::arg("archive"),
           nb::arg("threads"), nb::arg("device") = "cpu", nb::arg("is_lazy") = false)
      .def_prop_ro("device", [](Ref self) { return self.site().name(); })
      .def(
          "allocate",
          [](Ref self, DType dtype, const Integers& shape) {
            return self.site().allocate(dtype, shape);
          },
          Unlocked())
      .def("session", &Model::session, Unlocked())
      .def_prop_ro("entries",
                   [](Ref self) {
                     Names names;
                     for (const file::Entry& entry : self.entries()) names.push_back(entry.name);
                     return names;
                   })
      .def_prop_ro("files",
                   [](Ref self) {
                     std::map<std::string, Array> files;
                     for (const auto& [name, bytes] : self.files()) {
                       files[name] = {DType::U8, {static_cast<int64_t>(bytes.size())}, bytes};
                     }
                     return files;
                   })
      .def("find_entry", &Model::find_entry)
      .def("structure", [](Ref self, size_t entry) { return self.entries().at(entry).structure; })
      .def("inputs", [](Ref self, size_t entry) { return self.signature(entry).inputs(); })
      .def("outputs", [](Ref self, size_t entry) { return self.signature(entry).outputs(); })
      .def("keeps_rows_apart",
           [](Ref self, size_t number) {
             const file::Entry& entry = self.entries().at(number);
             return !entry.random && entry.measured.empty() && keeps_rows_apart(entry.graph);
           })
      .def_prop_ro("report", [](Ref self) { return self.report(); })
      .def_prop_ro("prepared_bytes", &Model::prepared_bytes)
      .def("output_shapes",
           [](Ref self, size_t entry, Views inputs) -> std::optional<std::vector<Integers>> {
             const deploy::Signature& signature = self.signature(entry);
             const Integers sizes = signature.bind(inputs);
             deploy::require_apart(signature, inputs);
             if (!signature.knows_output_shapes()) return std::nullopt;
             std::vector<Integers> shapes;
             while (shapes.size() < signature.outputs().size()) {
               shapes.push_back(signature.output_shape(shapes.size(), sizes));
             }
             return shapes;
           })
      .def(
          "run",
          [](Model& self, size_t entry, Views inputs, Views outputs, int threads, uintptr_t stream,
             bool waits) {
            const deploy::CallOptions options{
                .entry = entry, .threads = threads, .stream = pointer(stream)};
            self.run(inputs, outputs, options);
            if (waits) self.site().open(options, 0)->wait();
          },
          Unlocked())
      .def(
          "call",
          [](Model& self, size_t entry, Views inputs, int threads, uintptr_t stream,
             bool keeps_outputs_there) {
            return self.call(inputs,
                             {entry, threads, nullptr, pointer(stream), keeps_outputs_there});
          },
          Unlocked())
      .def("seed", &Model::seed, Unlocked())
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

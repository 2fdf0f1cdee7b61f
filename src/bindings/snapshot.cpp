#include "snapshot.h"

#include <cstddef>
#include <optional>

#include "interpreter.h"

namespace vitrify::bindings {
namespace {

using interpreter::field;

constexpr size_t word = sizeof(uint64_t);

/// Places lie all over the heap, and a model's run has just emptied the caches.
constexpr size_t prefetch_distance = 96;

/// Where PyTorch keeps things, in words. python/vitrify/_torch/snapshots.py finds that out.
struct TensorFields {
  size_t impl;           ///< In a Python tensor.
  size_t impl_size;      ///< Up to its last field.
  size_t rank;           ///< In a `TensorImpl`.
  size_t autograd_size;  ///< Of an `AutogradMeta`, up to the flag of `requires_grad`.
  size_t storage_size;
};
std::optional<TensorFields> tensor_fields;

// The first fields of a `TensorImpl`. Like its storage and its version counter, it starts with a
// table of methods and a count of references.
constexpr size_t header = 2;
constexpr size_t storage_field = 2;
constexpr size_t autograd_field = 3;
constexpr size_t version_field = 5;
/// Sizes and strides of a higher rank lie elsewhere.
constexpr uint64_t most_inline_rank = 5;

const uint64_t* follow(const void* object, size_t number) {
  return static_cast<const uint64_t* const*>(object)[number];
}

}  // namespace

void Snapshot::watch(const void* begin, size_t bytes) {
  const auto* words = static_cast<const uint64_t*>(begin);
  for (size_t i = 0; i * word < bytes; ++i) places_.push_back({words + i, words[i]});
}

void Snapshot::append(const Snapshot& other) {
  places_.insert(places_.end(), other.places_.begin(), other.places_.end());
  flags_.insert(flags_.end(), other.flags_.begin(), other.flags_.end());
}

void Snapshot::remember(const nb::tuple& objects) {
  for (const nb::handle each : objects) remembered_.push_back(each.ptr());
}

nb::object Snapshot::recall() const {
  // Allocating may run the collector, and with it any code, so it comes before the comparison.
  nb::object objects = nb::steal(PyTuple_New(std::ssize(remembered_)));
  if (!objects) throw nb::python_error();
  if (!holds()) return nb::none();
  for (Py_ssize_t i = 0; i < std::ssize(remembered_); ++i) {
    PyTuple_SetItem(objects.ptr(), i, Py_NewRef(remembered_[i]));
  }
  return objects;
}

int64_t Snapshot::first_change() const {
  const Place* const places = places_.data();
  const size_t count = places_.size();
  for (size_t i = 0; i < count; ++i) {
    __builtin_prefetch(places[std::min(i + prefetch_distance, count - 1)].word);
    if (*places[i].word != places[i].copy) return static_cast<int64_t>(i);
  }
  return -1;
}

void Snapshot::watch_class_of(nb::handle object) { watch(&object.ptr()->ob_type, word); }

bool Snapshot::watch_fields(nb::handle object) {
  if (!interpreter::facts.is_known) return false;
  // The rest of a function holds the interpreter's notes, which change as it runs.
  const size_t end = object.type().is(interpreter::facts.function_type)
                         ? interpreter::function_doc
                         : *field<size_t>(object.type(), interpreter::type_instance_size);
  watch_class_of(object);
  watch(object.ptr() + 1, end - sizeof(PyObject));
  return true;
}

bool Snapshot::watch_dict_of(nb::handle object) {
  if (interpreter::facts.dict_slot == nullptr) return false;
  PyObject* const* slot = interpreter::facts.dict_slot(object.ptr());
  if (slot == nullptr || *slot == nullptr) return false;
  watch(static_cast<const void*>(slot), word);
  return true;
}

bool Snapshot::watch_class(nb::handle type) {
  if (!interpreter::facts.is_known || !type.is_type()) return false;
  // A change takes the tag away, and a look-up gives the class one that none has had.
  nb::hasattr(type, nb::steal(PyUnicode_InternFromString("__call__")));
  const auto* tag = field<unsigned>(type, interpreter::type_version);
  if (*tag == 0) return false;
  watch(tag, sizeof *tag);
  return true;
}

bool Snapshot::watch_items(nb::handle container) {
  if (!interpreter::facts.is_known) return false;
  PyObject* const object = container.ptr();
  if (const bool is_list = PyList_Check(object); is_list || PyTuple_Check(object)) {
    const size_t fields = is_list ? interpreter::list_items + word : sizeof(PyVarObject);
    PyObject* const* items = is_list ? *field<PyObject**>(container, interpreter::list_items)
                                     : interpreter::items_of_tuple(container);
    watch(&object->ob_type, fields - offsetof(PyObject, ob_type));
    watch(static_cast<const void*>(items), Py_SIZE(object) * word);
    return true;
  }
  if (!PyDict_Check(object)) return false;
  if (interpreter::facts.has_dict_versions) {
    watch(field<uint64_t>(container, interpreter::dict_version), word);
    return true;
  }
  const auto flag = interpreter::change_flag_of(container);
  if (flag == nullptr) return false;
  flags_.push_back(flag);
  watch(flag.get(), word);
  return true;
}

bool Snapshot::watch_tensor(nb::handle tensor) {
  if (!tensor_fields) return false;
  const uint64_t* impl = follow(tensor.ptr(), tensor_fields->impl);
  if (impl[tensor_fields->rank] > most_inline_rank) return false;
  watch(&tensor.ptr()->ob_type, tensor_fields->impl * word);
  watch(impl + header, (tensor_fields->impl_size - header) * word);
  if (const uint64_t* autograd = follow(impl, autograd_field)) {
    watch(autograd + tensor_fields->autograd_size - 1, word);
  }
  return true;
}

void Snapshot::watch_contents(nb::handle tensor) {
  if (!tensor_fields) return;
  const uint64_t* impl = follow(tensor.ptr(), tensor_fields->impl);
  if (const uint64_t* storage = follow(impl, storage_field)) {
    watch(storage + header, (tensor_fields->storage_size - header) * word);
  }
  if (const uint64_t* version = follow(impl, version_field)) watch(version + header, word);
}

void bind_snapshot(nb::module_& module) {
  nb::class_<Snapshot>(module, "Snapshot")
      .def(nb::init<>())
      .def("watch_fields", &Snapshot::watch_fields)
      .def("watch_class_of", &Snapshot::watch_class_of, nb::arg().none())
      .def("watch_dict_of", &Snapshot::watch_dict_of)
      .def("watch_class", &Snapshot::watch_class)
      .def("watch_items", &Snapshot::watch_items)
      .def("watch_tensor", &Snapshot::watch_tensor)
      .def("watch_contents", &Snapshot::watch_contents)
      .def("remember", &Snapshot::remember)
      .def("recall", &Snapshot::recall)
      .def("first_change", &Snapshot::first_change)
      .def("__len__", &Snapshot::size);
  module.def("describe_tensors", [](size_t impl, size_t impl_size, size_t rank,
                                    size_t autograd_size, size_t storage_size) {
    tensor_fields = {impl, impl_size, rank, autograd_size, storage_size};
  });
}

}  // namespace vitrify::bindings

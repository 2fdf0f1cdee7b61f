#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "bindings.h"

/// What the stable ABI hides of CPython's objects, and a call has no time to ask for.
///
/// One binary serves several releases, so it learns at run time which one it is in. A build for one
/// release checks these offsets, which are in bytes, against that release's headers.
namespace vitrify::bindings::interpreter {

constexpr size_t list_items = sizeof(PyVarObject);
constexpr size_t type_instance_size = sizeof(PyVarObject) + sizeof(void*);
constexpr size_t type_version = sizeof(PyVarObject) + 45 * sizeof(void*);
/// The fields before this one are the function's code, names, scopes and defaults.
constexpr size_t function_doc = sizeof(PyObject) + 8 * sizeof(void*);
/// No other state of any dictionary has had the same (PEP 509).
constexpr size_t dict_version = sizeof(PyObject) + sizeof(Py_ssize_t);

struct Facts {
  bool is_known;  ///< Otherwise the offsets above must not be used.
  bool has_dict_versions;
  size_t tuple_items;
  nb::handle function_type;
  PyObject** (*dict_slot)(PyObject*);  ///< Null if it is not to be had.
};

/// Those of the running release, once `examine` has been called.
inline Facts facts;
void examine();

/// A word that changes with the dictionary's next change, or its end. It is null in the releases
/// that have versions instead, and in those that have neither.
std::shared_ptr<const uint64_t> change_flag_of(nb::handle dict);

template <class Field>
Field* field(nb::handle object, size_t offset) {
  return reinterpret_cast<Field*>(reinterpret_cast<std::byte*>(object.ptr()) + offset);
}

/// In any release.
inline PyObject** items_of_tuple(nb::handle tuple) {
  return field<PyObject*>(tuple, facts.tuple_items);
}

}  // namespace vitrify::bindings::interpreter

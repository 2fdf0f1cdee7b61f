#include "interpreter.h"

#include <dlfcn.h>

#include <unordered_map>

namespace vitrify::bindings::interpreter {
namespace {

/// Python 3.13 has versions, but setting an instance's attribute leaves its dictionary's as it was.
constexpr long first_without_dict_versions = 0x030D0000;
/// In 3.13.0, it tells no watcher either.
constexpr long first_with_dict_watchers = 0x030D0100;
/// Raise it once the checks below, and tests/python/test_guards.py, pass under that release.
constexpr long first_unknown = 0x03100000;

#ifndef Py_LIMITED_API
constexpr bool is_unknown = PY_VERSION_HEX >= first_unknown;
static_assert(is_unknown || list_items == offsetof(PyListObject, ob_item));
static_assert(is_unknown || type_instance_size == offsetof(PyTypeObject, tp_basicsize));
static_assert(is_unknown || type_version == offsetof(PyTypeObject, tp_version_tag));
static_assert(is_unknown || function_doc == offsetof(PyFunctionObject, func_doc));
static_assert(is_unknown || dict_version == offsetof(PyDictObject, ma_used) + sizeof(Py_ssize_t));
#endif

/// Linking to a function outside the stable ABI would stop the import in a release that lacks it.
template <class Function>
Function* look_up(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

/// Python's lock guards it.
struct DictWatcher {
  int id;
  int (*watch)(int id, PyObject* dict);
  std::unordered_map<const PyObject*, std::shared_ptr<uint64_t>> flags;
};
/// It is never freed, as dictionaries change until the process ends.
DictWatcher* dict_watcher = nullptr;

int on_dict_event(int /*event*/, PyObject* dict, PyObject* /*key*/, PyObject* /*value*/) {
  if (const auto entry = dict_watcher->flags.extract(dict)) *entry.mapped() = 1;
  return 0;
}

void start_dict_watcher() {
  auto* const add = look_up<int(decltype(&on_dict_event))>("PyDict_AddWatcher");
  auto* const watch = look_up<int(int, PyObject*)>("PyDict_Watch");
  if (add == nullptr || watch == nullptr) return;
  if (const int id = add(on_dict_event); id >= 0) {
    dict_watcher = new DictWatcher{id, watch, {}};
  } else {
    PyErr_Clear();  // Python has only a few, and others have taken them.
  }
}

}  // namespace

void examine() {
  const auto release = nb::cast<long>(nb::module_::import_("sys").attr("hexversion"));
  facts.is_known = release < first_unknown;
  facts.has_dict_versions = release < first_without_dict_versions;
  if (facts.is_known) facts.dict_slot = look_up<PyObject**(PyObject*)>("_PyObject_GetDictPtr");
  if (facts.is_known && release >= first_with_dict_watchers) start_dict_watcher();
  facts.function_type = nb::module_::import_("types").attr("FunctionType").ptr();

  const nb::tuple probe = nb::make_tuple(nb::none());
  facts.tuple_items = nb::cast<size_t>(probe.type().attr("__basicsize__"));
  if (items_of_tuple(probe)[0] != Py_None) {
    throw nb::import_error("this Python does not lay out its tuples as CPython does");
  }
}

std::shared_ptr<const uint64_t> change_flag_of(nb::handle dict) {
  if (dict_watcher == nullptr) return nullptr;
  if (dict_watcher->watch(dict_watcher->id, dict.ptr()) != 0) throw nb::python_error();
  return dict_watcher->flags.try_emplace(dict.ptr(), std::make_shared<uint64_t>()).first->second;
}

}  // namespace vitrify::bindings::interpreter

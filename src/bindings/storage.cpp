// PyTorch calls a storage's *hook*, if it has one, and then removes it, before it gives anything a
// pointer through which to write. So a hook that does nothing is an exact sign that nothing has
// been written. python/vitrify/internals/storage.py finds out where a `c10::StorageImpl` keeps it.

#include <atomic>

#include "bindings.h"

namespace vitrify::bindings {
namespace {

using Hook = void (*)(void* storage);

void do_nothing(void* /*storage*/) {}

struct StorageHooks {
  nb::object storage_of;  ///< From a tensor to the address of its `StorageImpl`.
  size_t hook_offset;
  size_t check_offset;  ///< Of the bool without which PyTorch does not look for a hook.

  template <typename Field>
  std::atomic_ref<Field> field(nb::handle tensor, size_t offset) const {
    return std::atomic_ref(
        *static_cast<Field*>(pointer(nb::cast<uintptr_t>(storage_of(tensor)) + offset)));
  }

  bool is_unwritten(nb::handle tensor) const {
    return field<Hook>(tensor, hook_offset).load() == do_nothing;
  }

  /// A storage that has another's hook keeps that.
  void mark_unwritten(nb::handle tensor) const {
    Hook none = nullptr;
    if (field<Hook>(tensor, hook_offset).compare_exchange_strong(none, do_nothing))
      field<bool>(tensor, check_offset) = true;
  }
};

}  // namespace

void bind_storage(nb::module_& module) {
  nb::class_<StorageHooks>(module, "StorageHooks")
      .def(nb::init<nb::object, size_t, size_t>(), nb::arg("storage_of"), nb::arg("hook_offset"),
           nb::arg("check_offset"))
      .def("is_unwritten", &StorageHooks::is_unwritten)
      .def("mark_unwritten", &StorageHooks::mark_unwritten);
}

}  // namespace vitrify::bindings

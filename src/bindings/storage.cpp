// PyTorch calls a storage's *hook*, if it has one, and then removes it, before it gives anything a
// pointer through which to write. So a hook that does nothing is an exact sign that nothing has
// been written. python/vitrify/_torch/storage.py finds out where a `c10::StorageImpl` keeps it.

#include <atomic>

#include <utility>
#include "bindings.h"

namespace vitrify::bindings {
namespace {

using Hook = void (*)(void* storage);

void do_nothing(void* /*storage*/) {}

struct StorageHooks {
  nb::object storage_of;  ///< From a tensor to the address of its `StorageImpl`.
  size_t hook_offset;
  size_t check_offset;  ///< Of the bool without which PyTorch does not look for a hook.

  std::pair<std::atomic_ref<Hook>, std::atomic_ref<bool>> fields(nb::handle tensor) const {
    const auto storage = nb::cast<uintptr_t>(storage_of(tensor));
    return {std::atomic_ref(*static_cast<Hook*>(pointer(storage + hook_offset))),
            std::atomic_ref(*static_cast<bool*>(pointer(storage + check_offset)))};
  }

  /// A thread that was taking the hook off while it was put back may have cleared the bool since.
  bool is_unwritten(nb::handle tensor) const {
    const auto [hook, is_checked] = fields(tensor);
    return hook.load() == do_nothing && is_checked.load();
  }

  /// A storage that has another's hook keeps that.
  void mark_unwritten(nb::handle tensor) const {
    const auto [hook, is_checked] = fields(tensor);
    Hook found = nullptr;
    if (hook.compare_exchange_strong(found, do_nothing) || found == do_nothing) is_checked = true;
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

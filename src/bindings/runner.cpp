#include <sys/syscall.h>
#include <unistd.h>

#include <stdexcept>
#include <string_view>
#include <utility>

#include "base/interruption.h"
#include "bindings.h"
#include "call.h"
#include "compiler/compile.h"
#include "cpu/device/contents.h"
#include "cpu/device/device.h"
#include "cpu/device/memory.h"
#include "cpu/device/offload.h"
#include "cpu/device/parallel.h"
#include "reports.h"

namespace vitrify::bindings {
namespace {

/// Runs Python's signal handlers, which only the first thread does. What one raises stays pending.
bool has_signal_raised() {
  if (syscall(SYS_gettid) != getpid()) return false;  // glibc 2.28 has no `gettid`.
  const cpu::WorkingMemoryInUse reserved;             // A handler may run programs.
  const nb::gil_scoped_acquire locked;
  return PyErr_CheckSignals() != 0;
}

/// Calls a program on PyTorch's tensors, on the CPU.
class Runner {
 public:
  Runner(const Graph& graph, const Compiled& compiled, const nb::dict& dtypes, nb::object allocate,
         nb::object conform, nb::object count_threads, nb::object watch)
      : program_(compiled.program),
        sources_(program_->sources()),
        description_(compiled.description),
        interface_(graph, dtypes, std::move(allocate), std::move(conform)),
        count_threads_(std::move(count_threads)),
        watch_(std::move(watch)) {}

  nb::list run(const nb::args& arguments) {
    try {
      return run_program(arguments);
    } catch (nb::python_error& error) {
      // PyTorch's allocator fails with a plain RuntimeError.
      if (std::string_view(error.what()).find("DefaultCPUAllocator") == std::string_view::npos)
        throw;
      nb::raise_from(error, PyExc_MemoryError, "could not allocate a tensor");
    }
  }

 private:
  nb::list run_program(const nb::args& arguments) {
    TensorInterface::Call call = interface_.begin(arguments, writes_.address());
    writes_.stamp(call, *program_, sources_);
    cpu::Device device(cpu::threads_beside_pytorch(nb::cast<int>(count_threads_())),
                       begin_timed_run(description_, call.sizes));
    std::vector<int> prepared;
    {
      const nb::gil_scoped_release unlocked;
      prepared = program_->run(device, {call.sizes, call.inputs, call.outputs});
    }
    // Another program may have prepared them, under options that watch them differently.
    if (!std::exchange(has_run_, true)) prepared = sources_;
    for (const int position : prepared) watch_(call.tensors.at(position));
    return interface_.finish(arguments, call);
  }

  std::shared_ptr<const runtime::Program> program_;
  std::vector<int> sources_;
  std::shared_ptr<const PlanDescription> description_;
  TensorInterface interface_;
  WriteWatch writes_;
  nb::object count_threads_;
  nb::object watch_;
  bool has_run_ = false;
};

}  // namespace

void bind_runner(nb::module_& module) {
  set_interruption_check(has_signal_raised);

  nb::class_<Runner>(module, "Runner")
      .def(nb::init<const Graph&, const Compiled&, const nb::dict&, nb::object, nb::object,
                    nb::object, nb::object>(),
           nb::arg("graph"), nb::arg("compiled"), nb::arg("dtypes"), nb::arg("allocate"),
           nb::arg("conform"), nb::arg("count_threads"), nb::arg("watch"))
      .def("run", &Runner::run);

  module.def("forget_weights",
             [](uintptr_t begin, size_t bytes) { runtime::forget_weights(pointer(begin), bytes); });
  module.def("unbind_weights", &unbind_weights);
  module.def("hash_contents", [](uintptr_t begin, size_t bytes, bool maps_file) {
    const nb::gil_scoped_release unlocked;
    return cpu::hash_contents(pointer(begin), bytes, maps_file);
  });
  module.def("offload", [](uintptr_t begin, size_t bytes, int file) {
    const nb::gil_scoped_release unlocked;
    return cpu::offload(pointer(begin), bytes, file);
  });
  module.def("unmap_files",
             [](uintptr_t begin, size_t bytes) { cpu::unmap_files(pointer(begin), bytes); });
  module.def("is_held_in_memory", &cpu::is_held_in_memory);
  module.def("threads_beside_pytorch", &cpu::threads_beside_pytorch);
  module.def("prepared_bytes", &runtime::prepared_bytes);
  module.def("completed_runs", &completed_runs);
}

}  // namespace vitrify::bindings

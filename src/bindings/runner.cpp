#include <unistd.h>

#include <atomic>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "bindings.h"
#include "compiler/compile.h"
#include "reports.h"
#include "runtime/interruption.h"
#include "runtime/offload.h"
#include "runtime/parallel.h"
#include "tensor.h"

namespace vitrify::bindings {
namespace {

std::atomic<int64_t> completed_runs{0};

/// Runs Python's signal handlers, which only the first thread does. What one raises stays pending.
bool has_signal_raised() {
  if (gettid() != getpid()) return false;
  const nb::gil_scoped_acquire locked;
  return PyErr_CheckSignals() != 0;
}

/// Calls a program on PyTorch's tensors.
class Runner {
 public:
  Runner(const Graph& graph, const Compiled& compiled, const nb::dict& dtypes, nb::object allocate,
         nb::object conform, nb::object count_threads, nb::object watch)
      : program_(compiled.program),
        blueprint_(compiled.blueprint),
        symbols_(graph.symbols().size()),
        allocate_(std::move(allocate)),
        conform_(std::move(conform)),
        count_threads_(std::move(count_threads)),
        watch_(std::move(watch)) {
    const auto layout = [&](Value value, const Shape& strides) {
      return Layout{dtypes[nb::cast(graph.dtype(value))], graph.shape(value), strides};
    };
    for (const Input& input : graph.inputs()) {
      Slot slot{layout(input.value, input.strides), input.is_weight};
      slot.check_once = input.is_weight && slot.layout.is_constant();
      inputs_.push_back(std::move(slot));
    }
    for (const Output& output : graph.outputs()) {
      outputs_.push_back({layout(output.value, output.strides), output.overwrites});
    }
  }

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
    require(arguments.size() == symbols_ + inputs_.size(),
            "expected {} sizes and {} tensors, but got {} arguments", symbols_, inputs_.size(),
            arguments.size());
    Integers sizes(symbols_);
    for (size_t id = 0; id < symbols_; ++id) sizes[id] = nb::cast<int64_t>(arguments[id]);

    std::vector<nb::object> tensors(inputs_.size());
    std::vector<runtime::Argument> inputs(inputs_.size());
    for (size_t position = 0; position < inputs_.size(); ++position) {
      tensors[position] = nb::borrow(arguments[symbols_ + position]);
      inputs[position] = read(inputs_[position], tensors[position], sizes);
    }

    nb::list results;
    std::vector<void*> outputs;
    outputs.reserve(outputs_.size());
    for (const auto& [layout, overwrites] : outputs_) {
      if (overwrites) {
        outputs.push_back(nullptr);
        results.append(arguments[symbols_ + *overwrites]);
        continue;
      }
      const nb::object result =
          allocate_(to_tuple(layout.shape, sizes), to_tuple(layout.strides, sizes), layout.dtype);
      outputs.push_back(memory_of(result, layout, sizes));
      results.append(result);
    }

    const int threads = runtime::threads_beside_pytorch(nb::cast<int>(count_threads_()));
    const runtime::Call call{sizes, inputs, outputs, threads, begin_timed_run(blueprint_, sizes)};
    std::vector<int> prepared;
    {
      const nb::gil_scoped_release unlocked;
      prepared = program_->run(call);
    }
    // Another program may have prepared them, under options that watch them differently.
    if (!std::exchange(has_run_, true)) prepared = program_->sources();
    for (const int position : prepared) watch_(tensors.at(position));
    for (const auto& [layout, overwrites] : outputs_) {
      if (!overwrites) continue;
      const nb::handle given = arguments[symbols_ + *overwrites];
      if (!given.is(tensors[*overwrites])) given.attr("data").attr("copy_")(tensors[*overwrites]);
    }
    completed_runs.fetch_add(1, std::memory_order_relaxed);
    return results;
  }

  /// An input, and what the last call learned about it. Python's lock guards the latter.
  struct Slot {
    Layout layout;
    bool is_weight;
    /// Dynamo's guards check most layouts already, so a model's hundreds of weights are checked
    /// again only when they move.
    bool check_once = false;
    const void* checked = nullptr;
    /// Asking a tensor for a version that it lacks throws, which is slow.
    bool had_version = true;
  };

  static void* memory_of(nb::handle tensor, const Layout& layout, std::span<const int64_t> sizes) {
    void* data = data_of(tensor);
    // Not an `Error`, after which the caller would try the same tensor in PyTorch.
    if (!data && !layout.is_empty(sizes)) {
      throw std::runtime_error("a tensor has elements but no memory");
    }
    return data;
  }

  /// Replaces `tensor` by a copy if it does not lie as the program expects.
  runtime::Argument read(Slot& slot, nb::object& tensor, std::span<const int64_t> sizes) const {
    const Layout& layout = slot.layout;
    const void* data = memory_of(tensor, layout, sizes);
    if (!data || data != slot.checked) {
      if (!has_layout(tensor, layout, sizes)) {
        tensor = conform_(tensor, to_tuple(layout.shape, sizes), to_tuple(layout.strides, sizes),
                          layout.dtype);
        require(has_layout(tensor, layout, sizes), "a tensor is not laid out as it was traced");
        data = memory_of(tensor, layout, sizes);
      } else if (slot.check_once) {
        slot.checked = data;
      }
    }
    if (!slot.is_weight) return {data};
    const uint64_t version = slot.had_version || has_version(tensor) ? version_of(tensor) : 0;
    slot.had_version = version != 0;
    return {data, version};
  }

  std::shared_ptr<const runtime::Program> program_;
  std::shared_ptr<const Blueprint> blueprint_;
  size_t symbols_;
  std::vector<Slot> inputs_;
  std::vector<std::pair<Layout, std::optional<int>>> outputs_;
  nb::object allocate_;
  nb::object conform_;
  nb::object count_threads_;
  nb::object watch_;
  bool has_run_ = false;
};

}  // namespace

void bind_runner(nb::module_& module) {
  runtime::set_interruption_check(has_signal_raised);

  nb::class_<Runner>(module, "Runner")
      .def(nb::init<const Graph&, const Compiled&, const nb::dict&, nb::object, nb::object,
                    nb::object, nb::object>(),
           nb::arg("graph"), nb::arg("compiled"), nb::arg("dtypes"), nb::arg("allocate"),
           nb::arg("conform"), nb::arg("count_threads"), nb::arg("watch"))
      .def("run", &Runner::run);

  module.def("forget_weights",
             [](uintptr_t begin, size_t bytes) { runtime::forget_weights(pointer(begin), bytes); });
  module.def("offload", [](uintptr_t begin, size_t bytes, int file) {
    const nb::gil_scoped_release unlocked;
    return runtime::offload(pointer(begin), bytes, file);
  });
  module.def("unmap_files",
             [](uintptr_t begin, size_t bytes) { runtime::unmap_files(pointer(begin), bytes); });
  module.def("is_held_in_memory", &runtime::is_held_in_memory);
  module.def("threads_beside_pytorch", &runtime::threads_beside_pytorch);
  module.def("prepared_bytes", &runtime::prepared_bytes);
  module.def("completed_runs", [] { return completed_runs.load(); });
}

}  // namespace vitrify::bindings

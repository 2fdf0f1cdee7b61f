#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "call.h"
#include "compiler/compile.h"
#include "cuda/device/device.h"
#include "cuda/select/algorithms.h"
#include "reports.h"

namespace vitrify::bindings {
namespace {

/// Python's lock guards it.
bool isolates_buffers = false;

/// A tensor of bytes. It may be made and dropped without Python's lock.
class TensorMemory final : public cuda::Allocation {
 public:
  TensorMemory(nb::handle host, size_t bytes) {
    const nb::gil_scoped_acquire locked;
    tensor_ = host.attr("allocate_bytes")(bytes);
    share_ = host.attr("use_on_current_stream");
    data_ = static_cast<std::byte*>(data_of(tensor_));
    size_ = bytes;
  }

  ~TensorMemory() override {
    const nb::gil_scoped_acquire locked;
    tensor_.reset();
    share_.reset();
  }

  void use_on_current_stream() const override {
    const nb::gil_scoped_acquire locked;
    share_(tensor_);
  }

 private:
  nb::object tensor_;
  nb::object share_;
};

/// Calls a graph on PyTorch's tensors, on one GPU. _core.pyi says what `host` must have.
class CudaRunner {
 public:
  CudaRunner(const Graph& graph, int ordinal, const std::vector<int>& on_host,
             const nb::dict& dtypes, nb::object host, nb::object specialize)
      : ordinal_(ordinal),
        interface_(graph, dtypes, host.attr("allocate"), host.attr("conform"), ordinal, on_host),
        specialize_(std::move(specialize)),
        host_(std::move(host)) {
    for (const Input& input : graph.inputs())
      element_bytes_.push_back(size_in_bytes(graph.dtype(input.value)));
  }

  nb::list run(const nb::args& arguments) {
    try {
      return run_program(arguments);
    } catch (const std::bad_alloc&) {
      const nb::object error = host_.attr("OutOfMemoryError");
      PyErr_SetString(error.ptr(), "CUDA out of memory, for a kernel of Vitrify's");
      throw nb::python_error();
    }
  }

 private:
  /// By its position, the elements by which each weight misses the start of a chunk.
  using Leads = std::map<int, int64_t>;

  struct Variant {
    Compiled compiled;
    std::vector<int> sources;
  };

  nb::list run_program(const nb::args& arguments) {
    cuda::Card& card = cuda::Card::open(ordinal_);
    TensorInterface::Call call = interface_.begin(arguments, writes_.address());
    const Leads leads = align(call);
    const Variant& variant = find_variant(leads);
    writes_.stamp(call, *variant.compiled.program, variant.sources);
    for (const auto& [position, lead] : leads) {
      call.inputs[position].data = static_cast<const std::byte*>(call.inputs[position].data) -
                                   lead * element_bytes_[position];
    }

    auto* stream = static_cast<cuda::Stream>(pointer(nb::cast<uintptr_t>(host_.attr("stream")())));
    std::vector<runtime::StepTime>* times =
        begin_timed_run(variant.compiled.description, call.sizes);
    const bool isolates = isolates_buffers;
    {
      const nb::gil_scoped_release unlocked;
      cuda::Device device(
          card, stream, [&](size_t bytes) { return std::make_shared<TensorMemory>(host_, bytes); },
          isolates, times);
      for (size_t i = 0; i < call.inputs.size(); ++i) {
        if (interface_.inputs()[i].layout.device < 0)
          call.inputs[i].data = device.upload(call.inputs[i].data, element_bytes_[i]);
      }
      variant.compiled.program->run(device, {call.sizes, call.inputs, call.outputs});
    }
    return interface_.finish(arguments, call);
  }

  /// Kernels count on each buffer starting a chunk. A weight that does not gets code of its own,
  /// and any other input is copied.
  Leads align(TensorInterface::Call& call) const {
    Leads leads;
    for (int i = 0; i < std::ssize(call.inputs); ++i) {
      const TensorInterface::Slot& slot = interface_.inputs()[i];
      const auto lead = static_cast<int64_t>(reinterpret_cast<uintptr_t>(call.inputs[i].data) %
                                             cuda::chunk_bytes);
      if (lead == 0 || slot.layout.device < 0) continue;
      if (slot.is_weight) {
        leads[i] = lead / element_bytes_[i];
        continue;
      }
      call.tensors[i] = host_.attr("aligned_copy")(call.tensors[i]);
      call.inputs[i].data = data_of(call.tensors[i]);
    }
    return leads;
  }

  const Variant& find_variant(const Leads& leads) {
    const auto key = std::pair(nb::cast<int>(host_.attr("precision")()), leads);
    if (const auto known = variants_.find(key); known != variants_.end()) return known->second;
    const auto compiled = nb::cast<Compiled>(specialize_(key.first, leads));
    return variants_.try_emplace(key, compiled, compiled.program->sources()).first->second;
  }

  int ordinal_;
  TensorInterface interface_;
  nb::object specialize_;
  WriteWatch writes_;
  nb::object host_;
  std::vector<int> element_bytes_;
  std::map<std::pair<int, Leads>, Variant> variants_;
};

}  // namespace

void bind_cuda(nb::module_& module) {
  nb::class_<cuda::Target>(module, "CudaTarget")
      .def(nb::init<int, int64_t, bool, bool, std::optional<int>>(), nb::arg("multiprocessors"),
           nb::arg("shared_bytes"), nb::arg("tf32_matmul") = false,
           nb::arg("tf32_convolution") = true, nb::arg("ordinal") = nb::none())
      .def_ro("multiprocessors", &cuda::Target::multiprocessors)
      .def_ro("shared_bytes", &cuda::Target::shared_bytes);
  nb::class_<cuda::CardFacts>(module, "CardFacts")
      .def_ro("name", &cuda::CardFacts::name)
      .def_ro("capability", &cuda::CardFacts::capability)
      .def_ro("target", &cuda::CardFacts::target)
      .def_prop_ro("obstacle", &cuda::CardFacts::obstacle);
  nb::class_<CudaRunner>(module, "CudaRunner")
      .def(nb::init<const Graph&, int, const std::vector<int>&, const nb::dict&, nb::object,
                    nb::object>(),
           nb::arg("graph"), nb::arg("ordinal"), nb::arg("on_host"), nb::arg("dtypes"),
           nb::arg("host"), nb::arg("specialize"))
      .def("run", &CudaRunner::run);

  module.def("find_cards", &cuda::find_cards);
  module.def("driver_version", &cuda::driver_version);
  module.def("open_card", [](int ordinal) { return cuda::Card::open(ordinal).target(); });
  module.def("with_unaligned_inputs", &cuda::with_unaligned_inputs);
  module.def("isolate_buffers", [](bool isolates) { isolates_buffers = isolates; });
}

}  // namespace vitrify::bindings

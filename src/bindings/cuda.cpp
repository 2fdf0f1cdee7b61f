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

/// Memory of the host's, which any card can reach at the same address.
class PinnedMemory {
 public:
  PinnedMemory(int ordinal, size_t bytes) : card_(cuda::Card::open(ordinal)) {
    const cuda::Card::Current current(card_);
    cuda::driver().allocate_host(&data_, bytes, cuda::api::host_portable_and_mapped);
  }
  /// The driver waits for the work that may still read it.
  ~PinnedMemory() {
    cuda::release_on(card_, [&] { cuda::driver().free_host(data_); });
  }
  PinnedMemory(const PinnedMemory&) = delete;
  PinnedMemory& operator=(const PinnedMemory&) = delete;

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(data_); }

 private:
  const cuda::Card& card_;
  void* data_ = nullptr;
};

class TorchLibrary final : public cuda::Library {
 public:
  explicit TorchLibrary(nb::object library) : library_(std::move(library)) {}

  void call(const cuda::Work& work) override {
    const nb::gil_scoped_acquire locked;
    library_.attr("call")(*arguments_of(work));
  }

  void capture(const cuda::Work& work, cuda::Stream stream,
               const std::function<void(cuda::CudaGraph)>& use) override {
    const nb::gil_scoped_acquire locked;
    const nb::object graph =
        library_.attr("capture")(reinterpret_cast<uintptr_t>(stream), *arguments_of(work));
    if (graph.is_none()) fail(ErrorKind::Device, "PyTorch's kernel could not be captured");
    use(static_cast<cuda::CudaGraph>(pointer(nb::cast<uintptr_t>(graph.attr("raw_cuda_graph")()))));
  }

  bool can_capture() override {
    const nb::gil_scoped_acquire locked;
    return nb::cast<bool>(library_.attr("can_capture")());
  }

 private:
  static nb::tuple arguments_of(const cuda::Work& work) {
    const cuda::LibraryProduct& product = work.kernel->product.value();
    const int slots =
        std::ranges::max(work.kernel->tensors, {}, &cuda::LibraryTensor::slot).slot + 1;
    const std::span sizes = std::span(work.arguments).subspan(slots);
    nb::list tensors;
    for (size_t i = 0; const auto& [slot, offset, strides] : work.kernel->tensors) {
      const auto& [dtype, shape] = product.types[i++];
      tensors.append(
          nb::make_tuple(work.arguments[slot] + offset.evaluate(sizes) * size_in_bytes(dtype),
                         dtype, to_tuple(shape, sizes), to_tuple(strides, sizes)));
    }
    const op::Convolution& geometry = product.geometry;
    const nb::tuple settings =
        product.attention
            ? nb::make_tuple(product.attention->scale.as_real(), product.attention->causal)
        : geometry.strides.empty() ? nb::tuple()
                                   : nb::make_tuple(geometry.before, geometry.strides,
                                                    geometry.dilations, geometry.groups);
    return nb::make_tuple(product.function, tensors, settings);
  }

  nb::object library_;
};

/// Calls a graph on PyTorch's tensors, on one GPU. _core.pyi says what `host` must have.
class CudaRunner {
 public:
  CudaRunner(const Graph& graph, int ordinal, const std::vector<int>& on_host,
             const nb::dict& dtypes, nb::object host, nb::object specialize)
      : ordinal_(ordinal),
        interface_(graph, dtypes, host.attr("allocate"), host.attr("conform"), ordinal, on_host),
        specialize_(std::move(specialize)),
        place_(host.attr("place")),
        library_(host.attr("library")),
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
    if (place_weights(call, variant)) return run_program(arguments);
    writes_.stamp(call, *variant.compiled.program, variant.sources);
    for (const auto& [position, lead] : leads) {
      call.inputs[position].data = static_cast<const std::byte*>(call.inputs[position].data) -
                                   lead * element_bytes_[position];
    }

    auto* stream = static_cast<cuda::Stream>(pointer(nb::cast<uintptr_t>(host_.attr("stream")())));
    const cuda::Device::Options options{
        .replays = &replays_,
        .weights = reinterpret_cast<uint64_t>(call.weights.get()),
        .library = &library_,
        .isolates_buffers = isolates_buffers,
        .times = begin_timed_run(variant.compiled.description, call.sizes)};
    {
      const nb::gil_scoped_release unlocked;
      cuda::Device device(
          card, stream, [&](size_t bytes) { return std::make_shared<TensorMemory>(host_, bytes); },
          options);
      for (size_t i = 0; i < call.inputs.size(); ++i) {
        if (interface_.inputs()[i].layout.device < 0)
          call.inputs[i].data = device.upload(call.inputs[i].data, element_bytes_[i]);
      }
      variant.compiled.program->run(device, {call.sizes, call.inputs, call.outputs});
    }
    return interface_.finish(arguments, call);
  }

  /// Under `offload_weights`, those that only preparing reads leave the card. Says if any moved.
  bool place_weights(const TensorInterface::Call& call, const Variant& variant) const {
    if (place_.is_none()) return false;
    bool has_moved = false;
    for (int i = 0; i < std::ssize(call.inputs); ++i) {
      TensorInterface::BoundWeight& bound = call.weights->each[i];
      if (bound.tensor == nullptr || std::exchange(bound.is_placed, true)) continue;
      const bool is_read = variant.compiled.program->main().uses_input(i);
      if (is_read || std::ranges::count(variant.sources, i) > 0) {
        has_moved |= nb::cast<bool>(place_(call.tensors[i], is_read));
      }
    }
    return has_moved;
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
  nb::object place_;
  TorchLibrary library_;
  cuda::Replays replays_;  ///< They go before the library, whose memory they use.
  nb::object host_;
  std::vector<int> element_bytes_;
  std::map<std::pair<int, Leads>, Variant> variants_;
};

}  // namespace

void bind_cuda(nb::module_& module) {
  nb::class_<cuda::Target>(module, "CudaTarget")
      .def(nb::init<int, int64_t, bool, bool, std::optional<int>, int, int>(),
           nb::arg("multiprocessors"), nb::arg("shared_bytes"), nb::arg("tf32_matmul") = false,
           nb::arg("tf32_convolution") = true, nb::arg("ordinal") = nb::none(),
           nb::arg("capability") = cuda::least_capability, nb::arg("driver") = cuda::least_driver)
      .def_rw("pinned_tile", &cuda::Target::pinned_tile)
      .def_rw("pinned_parts", &cuda::Target::pinned_parts)
      .def_ro("capability", &cuda::Target::capability)
      .def_ro("driver", &cuda::Target::driver)
      .def_ro("multiprocessors", &cuda::Target::multiprocessors)
      .def_ro("shared_bytes", &cuda::Target::shared_bytes);
  nb::class_<cuda::CardFacts>(module, "CardFacts")
      .def_ro("name", &cuda::CardFacts::name)
      .def_ro("target", &cuda::CardFacts::target)
      .def_ro("hertz", &cuda::CardFacts::hertz)
      .def_ro("bytes_per_second", &cuda::CardFacts::bytes_per_second)
      .def_prop_ro("obstacle", &cuda::CardFacts::obstacle);
  nb::class_<PinnedMemory>(module, "PinnedMemory")
      .def(nb::init<int, size_t>(), nb::arg("ordinal"), nb::arg("size"))
      .def_prop_ro("address", &PinnedMemory::address);
  nb::class_<cuda::Contest>(module, "Contest")
      .def_ro("name", &cuda::Contest::name)
      .def_ro("ours", &cuda::Contest::ours)
      .def_ro("theirs", &cuda::Contest::theirs)
      .def_ro("is_charged", &cuda::Contest::is_charged)
      .def_ro("count", &cuda::Contest::count);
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
  module.def("has_serial_work", &cuda::has_serial_work);
  module.def("input_layouts", [](const Graph& graph) {
    nb::list layouts;
    for (const Input& input : graph.inputs()) {
      layouts.append(nb::make_tuple(graph.dtype(input.value),
                                    to_tuple(graph.shape(input.value), graph.hints()),
                                    to_tuple(input.strides, graph.hints())));
    }
    return layouts;
  });
  module.def("isolate_buffers", [](bool isolates) { isolates_buffers = isolates; });
}

}  // namespace vitrify::bindings

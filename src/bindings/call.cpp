#include "call.h"

#include <algorithm>
#include <atomic>

#include <utility>
#include "base/error.h"
#include "base/hash.h"
#include "interpreter.h"

namespace vitrify::bindings {
namespace {

std::atomic<int64_t> runs{0};
uint64_t epoch = 0;  ///< Python's lock guards it.

/// More than the blocks of any model. Past it, most belong to models that have gone.
constexpr size_t most_sets_of_weights = 256;

void* memory_of(nb::handle tensor, const Layout& layout, std::span<const int64_t> sizes,
                nb::handle address = {}) {
  void* data = address ? pointer(nb::cast<uintptr_t>(address(tensor))) : data_of(tensor);
  // Not an `Error`, after which the caller would try the same tensor in PyTorch.
  if (!data && !layout.is_empty(sizes))
    throw std::runtime_error("a tensor has elements but no memory");
  return data;
}

}  // namespace

TensorInterface::TensorInterface(const Graph& graph, const nb::dict& dtypes, nb::object allocate,
                                 nb::object conform, int device, const std::vector<int>& on_host)
    : symbols_(graph.symbols().size()),
      allocate_(std::move(allocate)),
      conform_(std::move(conform)) {
  const auto layout = [&](Value value, const Shape& strides) {
    return Layout{dtypes[nb::cast(graph.dtype(value))], graph.shape(value), strides, device};
  };
  for (const Input& input : graph.inputs()) {
    Slot slot{layout(input.value, input.strides), input.is_weight};
    slot.is_bound = input.is_weight && slot.layout.is_constant();
    inputs_.push_back(std::move(slot));
  }
  for (const int position : on_host) inputs_.at(position).layout.device = -1;
  for (const Output& output : graph.outputs()) {
    outputs_.emplace_back(layout(output.value, output.strides), output.overwrites);
    if (output.overwrites) inputs_[*output.overwrites].is_written = true;
  }
}

bool TensorInterface::BoundWeights::are_current(PyObject* const* tensors) {
  size_t bound = 0;
  bool are_merged = true;
  for (size_t position = 0; position < each.size(); ++position) {
    if (each[position].tensor == nullptr) continue;
    if (each[position].tensor != tensors[position]) return false;
    are_merged = are_merged && each[position].is_merged;
    ++bound;
  }
  if (!are_merged || bound != merged_count) {
    merged = {};
    merged_count = bound;
    for (BoundWeight& weight : each) {
      merged.append(weight.snapshot);
      weight.is_merged = true;
    }
  }
  return merged.holds();
}

TensorInterface::Call TensorInterface::begin(const nb::args& arguments, nb::handle address) {
  require(arguments.size() == symbols_ + inputs_.size(),
          "expected {} sizes and {} tensors, but got {} arguments", symbols_, inputs_.size(),
          arguments.size());
  Call call{Integers(symbols_), std::vector<nb::object>(inputs_.size()),
            std::vector<runtime::Argument>(inputs_.size())};
  for (size_t id = 0; id < symbols_; ++id) call.sizes[id] = nb::cast<int64_t>(arguments[id]);
  call.weights = weights_of(arguments);
  PyObject* const* tensors = interpreter::items_of_tuple(arguments) + symbols_;
  const bool are_current = call.weights->are_current(tensors);
  for (size_t position = 0; position < inputs_.size(); ++position) {
    Slot& slot = inputs_[position];
    BoundWeight& bound = call.weights->each[position];
    const nb::handle given = tensors[position];
    call.tensors[position] = nb::borrow(given);
    if (bound.tensor == given.ptr() && (are_current || bound.snapshot.holds())) {
      call.inputs[position] = bound.argument;
      continue;
    }
    // The snapshot comes first, so that it shows a change that another thread makes meanwhile.
    BoundWeight fresh{given.ptr()};
    const bool is_watched = slot.is_bound && fresh.snapshot.watch_tensor(given);
    if (is_watched) fresh.snapshot.watch_contents(given);
    call.inputs[position] = fresh.argument =
        read(slot, call.tensors[position], call.sizes, slot.is_written ? nb::handle() : address);
    bound = is_watched && call.tensors[position].is(given) ? std::move(fresh) : BoundWeight();
  }

  call.outputs.reserve(outputs_.size());
  for (const auto& [layout, overwrites] : outputs_) {
    if (overwrites) {
      call.outputs.push_back(nullptr);
      call.results.append(arguments[symbols_ + *overwrites]);
      continue;
    }
    const nb::object result = allocate_(to_tuple(layout.shape, call.sizes),
                                        to_tuple(layout.strides, call.sizes), layout.dtype);
    call.outputs.push_back(memory_of(result, layout, call.sizes));
    call.results.append(result);
  }
  return call;
}

std::shared_ptr<TensorInterface::BoundWeights> TensorInterface::weights_of(
    const nb::args& arguments) {
  if (std::exchange(epoch_, epoch) != epoch || weights_.size() > most_sets_of_weights)
    weights_.clear();
  const auto first = std::ranges::find(inputs_, true, &Slot::is_bound);
  const PyObject* key =
      first == inputs_.end()
          ? nullptr
          : interpreter::items_of_tuple(arguments)[symbols_ + (first - inputs_.begin())];
  std::shared_ptr<BoundWeights>& weights = weights_[key];
  if (!weights) weights = std::make_shared<BoundWeights>(std::vector<BoundWeight>(inputs_.size()));
  return weights;
}

nb::list TensorInterface::finish(const nb::args& arguments, const Call& call) const {
  for (const auto& [layout, overwrites] : outputs_) {
    if (!overwrites) continue;
    const nb::handle given = arguments[symbols_ + *overwrites];
    if (!given.is(call.tensors[*overwrites]))
      given.attr("data").attr("copy_")(call.tensors[*overwrites]);
  }
  runs.fetch_add(1, std::memory_order_relaxed);
  return call.results;
}

/// Replaces `tensor` by a copy if it does not lie as the program expects.
runtime::Argument TensorInterface::read(Slot& slot, nb::object& tensor,
                                        std::span<const int64_t> sizes, nb::handle address) const {
  const Layout& layout = slot.layout;
  const void* data = memory_of(tensor, layout, sizes, address);
  if (!has_layout(tensor, layout, sizes)) {
    tensor = conform_(tensor, to_tuple(layout.shape, sizes), to_tuple(layout.strides, sizes),
                      layout.dtype, layout.device);
    require(has_layout(tensor, layout, sizes), "a tensor is not laid out as it was traced");
    data = memory_of(tensor, layout, sizes, address);
  }
  if (!slot.is_weight) return {data};
  const uint64_t version = slot.had_version || has_version(tensor) ? version_of(tensor) : 0;
  slot.had_version = version != 0;
  return {data, version};
}

WriteWatch::WriteWatch() {
  const auto storage = nb::module_::import_("vitrify._torch.storage");
  const auto writes = nb::module_::import_("vitrify.execution.writes");
  address_ = storage.attr("address");
  is_unwritten_ = storage.attr("is_unwritten");
  trusted_ = writes.attr("trusted");
  examine_ = writes.attr("examine");
}

void WriteWatch::stamp(TensorInterface::Call& call, const runtime::Program& program,
                       std::span<const int> sources) const {
  for (const int position : sources) {
    runtime::Argument& input = call.inputs[position];
    const nb::handle tensor = call.tensors[position];
    TensorInterface::BoundWeight& bound = call.weights->each[position];
    const bool is_bound = bound.tensor == tensor.ptr() && bound.argument.data == input.data;
    uint64_t generation = is_bound ? bound.generation : 0;
    if (generation == 0) {
      const nb::tuple span =
          nb::make_tuple(reinterpret_cast<uintptr_t>(input.data), program.source_bytes(position));
      // Only Python marks a storage. So if it is marked after this, the snapshot has the mark.
      const bool holds = is_bound && bound.snapshot.holds();
      const nb::handle known =
          is_unwritten_(tensor).is(Py_True) ? PyDict_GetItem(trusted_.ptr(), span.ptr()) : nullptr;
      if (known && holds) bound.generation = nb::cast<uint64_t>(known);
      generation = nb::cast<uint64_t>(known ? nb::borrow(known) : examine_(tensor, span));
      // Memory that has no mark may have been written to without a change to the snapshot.
      if (!known) bound = {};
    }
    input.version = hash_bytes(&generation, sizeof generation, input.version);
  }
}

void unbind_weights() { ++epoch; }

int64_t completed_runs() { return runs.load(); }

}  // namespace vitrify::bindings

#pragma once

#include <array>
#include <memory_resource>
#include <optional>
#include <span>

#include "cuda/device/card.h"
#include "cuda/schedule/tensor_map.h"
#include "cuda/select/operations.h"
#include "runtime/device.h"

/// What a call gives a stream to do.
namespace vitrify::cuda {

/// Where a tensor of a library's product lies.
struct LibraryTensor {
  int slot;
  Extent offset;
  Shape strides;
};

struct CompiledKernel : runtime::CompiledKernel {
  /// Null if it is a library's.
  virtual Function function(std::span<const int64_t> sizes) const = 0;

  int threads = 0;
  int symbols = 0;  ///< How many of the leading sizes it takes.
  int64_t shared_bytes = 0;
  bool may_raise = false;
  bool halts = false;  ///< Whether it does nothing after a fault.
  bool starts_early = false;
  std::vector<TensorMap> maps;
  std::optional<LibraryProduct> product;
  std::vector<LibraryTensor> tensors;  ///< One for each of that product's types.
};

/// What the driver reads as it makes a launch or a node.
struct Parameters {
  std::vector<void*> pointers;
  std::vector<api::EncodedMap> maps;
};

/// One launch, with all that it needs.
struct Work {
  const CompiledKernel* kernel;
  Function function;
  unsigned blocks;
  /// Each has 8 bytes. A library's are the slots, and then all the sizes.
  std::pmr::vector<int64_t> arguments;
  bool is_last_check = false;  ///< Whether the call must wait for it, to hear of faults.

  /// It fills `parameters`, which must outlast the result.
  api::KernelNode as_node(Parameters& parameters) const;
  bool operator==(const Work&) const = default;
};

/// The kernels of another library, PyTorch's.
class Library {
 public:
  virtual ~Library() = default;

  /// Queues a product on the caller's stream.
  virtual void call(const Work& work) = 0;
  /// Captures one on `stream`, and lends the graph to `use`. Any memory that it needs stays for as
  /// long as this object does. Throws `ErrorKind::Device` if it cannot.
  virtual void capture(const Work& work, Stream stream,
                       const std::function<void(CudaGraph)>& use) = 0;
  /// A capture would make another thread's wait for the device fail.
  virtual bool can_capture() = 0;
};

/// A point in a stream's work.
class Marker {
 public:
  Marker(const Card& card, bool is_timed);
  ~Marker();
  Marker(const Marker&) = delete;
  Marker& operator=(const Marker&) = delete;

  Event event() const { return event_; }

 private:
  const Card& card_;
  Event event_ = nullptr;
};

/// Runs `release` in a card's context, unless that has gone: in a forked child, or at exit.
void release_on(const Card& card, const std::function<void()>& release) noexcept;

}  // namespace vitrify::cuda

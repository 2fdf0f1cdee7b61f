#pragma once

#include <optional>
#include <vector>

#include <map>
#include <memory>
#include "graph/graph.h"
#include "runtime/program.h"
#include "snapshot.h"
#include "tensor.h"

namespace vitrify::bindings {

/// How a graph takes PyTorch's tensors and gives them, on any device.
class TensorInterface {
 public:
  /// `device` is as in `Layout`. The inputs at `on_host` are on the CPU all the same.
  TensorInterface(const Graph& graph, const nb::dict& dtypes, nb::object allocate,
                  nb::object conform, int device = -1, const std::vector<int>& on_host = {});

  /// An input, and what the last call learned about it. Python's lock guards the latter.
  struct Slot {
    Layout layout;
    bool is_weight;
    bool is_written = false;
    /// Whether it is a weight of fixed sizes, which is bound once.
    bool is_bound = false;
    /// Asking a tensor for a version that it lacks throws, which is slow.
    bool had_version = true;
  };
  const std::vector<Slot>& inputs() const { return inputs_; }

  /// What was found out about a weight, which holds for as long as its snapshot does.
  struct BoundWeight {
    const PyObject* tensor = nullptr;
    Snapshot snapshot;
    runtime::Argument argument;
    /// Of its contents, if it is known that any write would show in the snapshot.
    uint64_t generation = 0;
    bool is_merged = false;
    bool is_placed = false;  ///< Whether offloading has seen it.
  };

  struct BoundWeights {
    /// Whether each of those that are bound is among `tensors` in its place, and is unchanged.
    bool are_current(PyObject* const* tensors);

    std::vector<BoundWeight> each;  ///< By position among the inputs.
    Snapshot merged;                ///< Of all that are bound, as one pass reads ahead better.
    size_t merged_count = 0;
  };

  /// The tensors of one call, and their addresses.
  struct Call {
    Integers sizes;
    /// The inputs. One that did not lie as the graph expects is a copy.
    std::vector<nb::object> tensors;
    std::vector<runtime::Argument> inputs;
    nb::list results;
    std::vector<void*> outputs;
    std::shared_ptr<BoundWeights> weights;
  };

  /// Reads the sizes and the inputs, and allocates the outputs. `address` is asked for
  /// that of each input which is only read.
  Call begin(const nb::args& arguments, nb::handle address);
  /// Writes back the inputs that were updated in copies, and gives the results.
  nb::list finish(const nb::args& arguments, const Call& call) const;

 private:
  runtime::Argument read(Slot& slot, nb::object& tensor, std::span<const int64_t> sizes,
                         nb::handle address) const;

  std::shared_ptr<BoundWeights> weights_of(const nb::args& arguments);

  size_t symbols_;
  /// By their first tensor, as one graph may serve many blocks.
  std::map<const PyObject*, std::shared_ptr<BoundWeights>> weights_;
  uint64_t epoch_ = 0;  ///< In which they were bound.
  std::vector<Slot> inputs_;
  std::vector<std::pair<Layout, std::optional<int>>> outputs_;
  nb::object allocate_;
  nb::object conform_;
};

/// Tells a program which of its weights have changed, as python/vitrify/execution/writes.py finds.
class WriteWatch {
 public:
  WriteWatch();

  /// Mixes its generation into the version of each input at `sources`.
  void stamp(TensorInterface::Call& call, const runtime::Program& program,
             std::span<const int> sources) const;

  /// Gives a tensor's address, and does not count as a write.
  nb::handle address() const { return address_; }

 private:
  nb::object address_;
  nb::object is_unwritten_;
  nb::object trusted_;
  nb::object examine_;
};

/// Has every weight bound anew. It is for when a generation is no longer to be trusted.
void unbind_weights();

/// How many calls have finished, in the whole process.
int64_t completed_runs();

}  // namespace vitrify::bindings

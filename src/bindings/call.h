#pragma once

#include <optional>
#include <vector>

#include "graph/graph.h"
#include "runtime/program.h"
#include "tensor.h"

namespace vitrify::bindings {

/// How a graph takes PyTorch's tensors and gives them, on any device.
class Signature {
 public:
  /// `device` is as in `Layout`. The inputs at `on_host` are on the CPU all the same.
  Signature(const Graph& graph, const nb::dict& dtypes, nb::object allocate, nb::object conform,
            int device = -1, const std::vector<int>& on_host = {});

  /// An input, and what the last call learned about it. Python's lock guards the latter.
  struct Slot {
    Layout layout;
    bool is_weight;
    bool is_written = false;
    /// A model's hundreds of weights are checked in full only when one of the three below changes.
    bool check_once = false;
    const void* checked = nullptr;
    nb::object shape;
    nb::object strides;
    /// Asking a tensor for a version that it lacks throws, which is slow.
    bool had_version = true;
  };
  const std::vector<Slot>& inputs() const { return inputs_; }

  /// The tensors of one call, and their addresses.
  struct Call {
    Integers sizes;
    /// The inputs. One that did not lie as the graph expects is a copy.
    std::vector<nb::object> tensors;
    std::vector<runtime::Argument> inputs;
    nb::list results;
    std::vector<void*> outputs;
  };

  /// Reads the sizes and the inputs, and allocates the outputs. `address` is asked for
  /// that of each input which is only read.
  Call begin(const nb::args& arguments, nb::handle address);
  /// Writes back the inputs that were updated in copies, and gives the results.
  nb::list finish(const nb::args& arguments, const Call& call) const;

 private:
  runtime::Argument read(Slot& slot, nb::object& tensor, std::span<const int64_t> sizes,
                         nb::handle address) const;

  size_t symbols_;
  std::vector<Slot> inputs_;
  std::vector<std::pair<Layout, std::optional<int>>> outputs_;
  nb::object allocate_;
  nb::object conform_;
};

/// Tells a program which of its weights have changed, as python/vitrify/compiling/writes.py finds.
class WriteWatch {
 public:
  WriteWatch();

  /// Mixes its generation into the version of each input at `sources`.
  void stamp(Signature::Call& call, const runtime::Program& program,
             std::span<const int> sources) const;

  /// Gives a tensor's address, and does not count as a write.
  nb::handle address() const { return address_; }

 private:
  nb::object address_;
  nb::object is_unwritten_;
  nb::object trusted_;
  nb::object examine_;
};

/// How many calls have finished, in the whole process.
int64_t completed_runs();

}  // namespace vitrify::bindings

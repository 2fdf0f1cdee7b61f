#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "../guard_pages.h"
#include "cpu/device/device.h"
#include "cpu/device/memory.h"
#include "runtime/program.h"

namespace vitrify {

/// While the result lives, the thread's calls have each temporary, each prepared weight and each
/// kernel's scratch memory against a guard of its own.
inline cpu::GuardPageAllocator guard_internals(GuardPage guard, int fill = 0xff) {
  return cpu::GuardPageAllocator([=](size_t bytes) { return guarded_memory(bytes, guard, fill); });
}

/// The inputs and outputs of one call of a graph, each against a guard.
class GuardedCall {
 public:
  GuardedCall(const Graph& graph, Integers sizes, GuardPage guard, int fill = 0xff)
      : sizes_(std::move(sizes)) {
    const auto allocate = [&](Value value, const Shape& strides) {
      const size_t bytes = count_bytes(graph[value].type, strides);
      return std::span(owners_.emplace_back(guarded_memory(bytes, guard, fill)).get(), bytes);
    };
    for (const Input& input : graph.inputs())
      inputs.push_back(allocate(input.value, input.strides));
    for (const Output& output : graph.outputs()) {
      outputs.push_back(output.overwrites ? inputs[*output.overwrites]
                                          : allocate(output.value, output.strides));
    }
  }
  GuardedCall(const GuardedCall&) = delete;
  GuardedCall& operator=(const GuardedCall&) = delete;
  ~GuardedCall() {
    for (const std::span input : inputs) runtime::forget_weights(input.data(), input.size());
  }

  void run(const runtime::Program& program, int threads = 1) const {
    std::vector<runtime::Argument> arguments;
    for (const std::span input : inputs) arguments.push_back({input.data()});
    std::vector<void*> results;
    for (const std::span output : outputs) results.push_back(output.data());
    cpu::Device device(threads);
    program.run(device, {sizes_, arguments, results});
  }

  /// From the first byte of each tensor to its last.
  std::vector<std::span<std::byte>> inputs;
  std::vector<std::span<std::byte>> outputs;

 private:
  size_t count_bytes(const Type& type, const Shape& strides) const {
    if (product(type.shape).evaluate(sizes_) == 0) return 0;
    Extent elements = 1;
    for (int axis = 0; axis < type.rank(); ++axis)
      elements += (type.shape[axis] - 1) * strides[axis];
    return (elements * size_in_bytes(type.dtype)).evaluate(sizes_);
  }

  Integers sizes_;
  std::vector<std::shared_ptr<std::byte>> owners_;
};

}  // namespace vitrify

#include "runtime/program.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/interruption.h"

namespace vitrify::runtime {

int64_t span_in_bytes(const Graph& graph, Value value, const Shape& strides) {
  const Shape shape = graph.shape(value);
  if (graph.estimate(product(shape)) == 0) return 0;
  Extent elements = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) elements += (shape[axis] - 1) * strides[axis];
  return graph.estimate(elements) * size_in_bytes(graph.dtype(value));
}

std::shared_ptr<const Memory> PreparedWeight::make(Device& device,
                                                   std::span<const void* const> inputs) const {
  std::vector<const void*> addresses;
  for (const int source : sources) addresses.push_back(inputs[source]);
  std::shared_ptr<Memory> memory = device.allocate(bytes);
  const std::array<void*, 1> output{memory->data()};
  executable->run(device, {}, addresses, output);
  device.publish(*memory);
  return memory;
}

Program::Program(const Graph& graph, std::shared_ptr<const Executable> main,
                 std::vector<PreparedWeight> preparations)
    : main_(std::move(main)),
      preparations_(std::move(preparations)),
      source_bytes_(graph.inputs().size()) {
  std::string listing;
  for (const PreparedWeight& preparation : preparations_) {
    listing += preparation.transform.to_string();
    for (const int source : preparation.sources) {
      listing += fmt::format("{} ", source);
      const Input& input = graph.inputs()[source];
      source_bytes_[source] = span_in_bytes(graph, input.value, input.strides);
    }
  }
  transforms_ = digest(listing);
}

std::vector<int> Program::sources() const {
  std::vector<int> positions;
  for (int position = 0; position < std::ssize(source_bytes_); ++position) {
    if (source_bytes_[position] > 0) positions.push_back(position);
  }
  return positions;
}

PreparedWeights Program::prepare(Device& device, std::span<const void* const> inputs,
                                 std::span<const Argument> states,
                                 std::vector<int>& prepared_from) const {
  PreparedWeights weights;
  device.start_preparing();
  for (const PreparedWeight& preparation : preparations_) {
    allow_interruption();
    WeightKey key{preparation.transform, {}};
    uint64_t stamp = 0;
    for (const int source : preparation.sources) {
      key.sources.push_back(inputs[source]);
      stamp = hash_bytes(&states[source], sizeof(Argument), stamp);
    }
    weights.push_back(find_or_prepare(key, stamp, [&] {
      auto block = preparation.make(device, inputs);
      prepared_from.insert(prepared_from.end(), preparation.sources.begin(),
                           preparation.sources.end());
      return block;
    }));
  }
  device.finish_preparing();
  return weights;
}

std::vector<int> Program::run(Device& device, const Call& call) const {
  require(call.inputs.size() == source_bytes_.size(), "{} inputs were given, not {}",
          call.inputs.size(), source_bytes_.size());
  std::vector<const void*> inputs;
  inputs.reserve(call.inputs.size() + preparations_.size());
  for (const Argument& input : call.inputs) inputs.push_back(input.data);

  std::vector<int> prepared_from;
  try {
    std::shared_ptr<const PreparedWeights> weights;
    if (!device.keeps_weights()) {
      PreparedWeights fresh;
      for (const PreparedWeight& each : preparations_) fresh.push_back(each.make(device, inputs));
      weights = std::make_shared<const PreparedWeights>(std::move(fresh));
    } else if (!preparations_.empty()) {
      std::vector<Argument> states(source_bytes_.size());
      for (size_t i = 0; i < states.size(); ++i) {
        if (source_bytes_[i] > 0) states[i] = call.inputs[i];
      }
      const size_t bytes = states.size() * sizeof(Argument);
      const Digest key{hash_bytes(states.data(), bytes, transforms_.high),
                       hash_bytes(states.data(), bytes, transforms_.low)};
      weights =
          find_or_collect(key, [&] { return prepare(device, inputs, states, prepared_from); });
    }
    for (size_t i = 0; i < preparations_.size(); ++i) {
      device.acquire(*(*weights)[i]);
      inputs.push_back((*weights)[i]->data());
    }
    main_->run(device, call.sizes, inputs, call.outputs);
  } catch (...) {
    // The caller will not hear of these, and so could never have them forgotten.
    for (const int source : prepared_from) forget_weights(inputs[source], 1);
    throw;
  }
  std::ranges::sort(prepared_from);
  prepared_from.erase(std::unique(prepared_from.begin(), prepared_from.end()), prepared_from.end());
  return prepared_from;
}

}  // namespace vitrify::runtime

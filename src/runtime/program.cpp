#include "runtime/program.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace vitrify::runtime {

int64_t span_in_bytes(const Graph& graph, Value value, const Shape& strides) {
  const Shape shape = graph.shape(value);
  if (graph.estimate(product(shape)) == 0) return 0;
  Extent elements = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) elements += (shape[axis] - 1) * strides[axis];
  return graph.estimate(elements) * size_in_bytes(graph.dtype(value));
}

Program::Program(const Graph& graph, std::shared_ptr<const Executable> main,
                 std::vector<Preparation> preparations)
    : main_(std::move(main)),
      preparations_(std::move(preparations)),
      source_bytes_(graph.inputs().size()) {
  for (const Preparation& preparation : preparations_) {
    for (const int source : preparation.sources) {
      const Input& input = graph.inputs()[source];
      source_bytes_[source] = span_in_bytes(graph, input.value, input.strides);
    }
  }
}

std::vector<int> Program::sources() const {
  std::vector<int> positions;
  for (int position = 0; position < std::ssize(source_bytes_); ++position) {
    if (source_bytes_[position] > 0) positions.push_back(position);
  }
  return positions;
}

std::vector<int> Program::run(const Call& call) const {
  require(call.inputs.size() == source_bytes_.size(), "{} inputs were given, not {}",
          call.inputs.size(), source_bytes_.size());
  std::vector<const void*> inputs;
  std::vector<std::array<uint64_t, 2>> states;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const Argument& input = call.inputs[i];
    inputs.push_back(input.data);
    states.push_back(
        {input.version, source_bytes_[i] > 0 ? fingerprint(input.data, source_bytes_[i]) : 0});
  }

  std::vector<int> prepared_from;
  std::vector<std::shared_ptr<const Block>> weights;
  try {
    const size_t working_bytes = working_memory_bytes();
    WeightKey key;
    for (const Preparation& preparation : preparations_) {
      key.recipe = preparation.recipe;
      key.sources.clear();
      uint64_t stamp = 0;
      for (const int source : preparation.sources) {
        key.sources.push_back(inputs[source]);
        stamp = hash_bytes(&states[source], sizeof states[source], stamp);
      }
      weights.push_back(find_or_prepare(key, stamp, [&] {
        auto block = std::make_shared<Block>(preparation.bytes);
        const std::array<void*, 1> output{block->data()};
        preparation.executable->run({}, key.sources, output, call.threads);
        prepared_from.insert(prepared_from.end(), preparation.sources.begin(),
                             preparation.sources.end());
        return block;
      }));
      inputs.push_back(weights.back()->data());
    }
    // Encoding a large weight can take far more than any call will.
    if (working_memory_bytes() > working_bytes) free_working_memory();
    main_->run(call.sizes, inputs, call.outputs, call.threads, call.times);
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

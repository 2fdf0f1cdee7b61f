#include "runtime/program.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "base/error.h"
#include "runtime/interruption.h"
#include "runtime/parallel.h"

namespace vitrify::runtime {
namespace {

/// A fingerprint waits a microsecond or two for memory, so a large model's are shared out.
constexpr size_t weights_per_task = 16;

}  // namespace

int64_t span_in_bytes(const Graph& graph, Value value, const Shape& strides) {
  const Shape shape = graph.shape(value);
  if (graph.estimate(product(shape)) == 0) return 0;
  Extent elements = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) elements += (shape[axis] - 1) * strides[axis];
  return graph.estimate(elements) * size_in_bytes(graph.dtype(value));
}

std::shared_ptr<const Block> Preparation::make(std::span<const void* const> inputs,
                                               int threads) const {
  std::vector<const void*> addresses;
  for (const int source : sources) addresses.push_back(inputs[source]);
  auto block = std::make_shared<Block>(bytes);
  const std::array<void*, 1> output{block->data()};
  executable->run({}, addresses, output, threads);
  return block;
}

Program::Program(const Graph& graph, std::shared_ptr<const Executable> main,
                 std::vector<Preparation> preparations)
    : main_(std::move(main)),
      preparations_(std::move(preparations)),
      source_bytes_(graph.inputs().size()) {
  std::string listing;
  for (const Preparation& preparation : preparations_) {
    listing += preparation.recipe.to_string();
    for (const int source : preparation.sources) {
      listing += fmt::format("{} ", source);
      const Input& input = graph.inputs()[source];
      source_bytes_[source] = span_in_bytes(graph, input.value, input.strides);
    }
  }
  recipes_ = digest(listing);
}

std::vector<int> Program::sources() const {
  std::vector<int> positions;
  for (int position = 0; position < std::ssize(source_bytes_); ++position) {
    if (source_bytes_[position] > 0) positions.push_back(position);
  }
  return positions;
}

std::vector<Program::State> Program::read_states(const Call& call) const {
  std::vector<State> states(source_bytes_.size());
  std::atomic<size_t> claimed = 0;
  const bool is_worth_sharing = states.size() >= 4 * weights_per_task;
  parallel(is_worth_sharing ? call.threads : 1, [&](int /*thread*/) {
    for (size_t first = 0; (first = claimed.fetch_add(weights_per_task)) < states.size();) {
      for (size_t i = first; i < std::min(first + weights_per_task, states.size()); ++i) {
        if (source_bytes_[i] == 0) continue;
        const Argument& input = call.inputs[i];
        states[i] = {input.data, input.version, fingerprint(input.data, source_bytes_[i])};
      }
    }
  });
  return states;
}

WeightSet Program::prepare(std::span<const void* const> inputs, std::span<const State> states,
                           int threads, std::vector<int>& prepared_from) const {
  const size_t working_bytes = working_memory_bytes();
  WeightSet weights;
  for (const Preparation& preparation : preparations_) {
    allow_interruption();
    WeightKey key{preparation.recipe, {}};
    uint64_t stamp = 0;
    for (const int source : preparation.sources) {
      key.sources.push_back(inputs[source]);
      stamp = hash_bytes(&states[source], sizeof(State), stamp);
    }
    weights.push_back(find_or_prepare(key, stamp, [&] {
      auto block = preparation.make(inputs, threads);
      prepared_from.insert(prepared_from.end(), preparation.sources.begin(),
                           preparation.sources.end());
      return block;
    }));
  }
  // Encoding a large weight can take far more than any call will.
  if (working_memory_bytes() > working_bytes) free_working_memory();
  return weights;
}

std::vector<int> Program::run(const Call& call) const {
  require(call.inputs.size() == source_bytes_.size(), "{} inputs were given, not {}",
          call.inputs.size(), source_bytes_.size());
  std::vector<const void*> inputs;
  inputs.reserve(call.inputs.size() + preparations_.size());
  for (const Argument& input : call.inputs) inputs.push_back(input.data);

  std::vector<int> prepared_from;
  try {
    std::shared_ptr<const WeightSet> weights;
    if (!preparations_.empty()) {
      const std::vector<State> states = read_states(call);
      const size_t bytes = states.size() * sizeof(State);
      const Digest key{hash_bytes(states.data(), bytes, recipes_.high),
                       hash_bytes(states.data(), bytes, recipes_.low)};
      weights = find_or_collect(
          key, [&] { return prepare(inputs, states, call.threads, prepared_from); });
      for (const auto& block : *weights) inputs.push_back(block->data());
    }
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

#include "runtime/executable.h"

#include <algorithm>

#include "base/checked.h"
#include "runtime/launch.h"
#include "runtime/memory.h"

namespace vitrify::runtime {

struct Executable::Binding {
  std::vector<int64_t> sizes;
  std::vector<int64_t> offsets;  ///< In the arena, by buffer.
  std::vector<int64_t> tasks;    ///< By step.
  int64_t most_tasks = 1;
  int64_t arena_bytes = 0;
  int64_t scratch_bytes = 0;
};

Executable::Executable(const Graph& graph, const plan::Plan& plan,
                       const std::vector<Routine>& routines)
    : symbols_(graph.symbols()),
      checks_(graph.checks()),
      inputs_(graph.inputs().size()),
      buffers_(plan.buffers),
      lifetimes_(find_lifetimes(plan)) {
  for (const Output& output : graph.outputs()) {
    output_bytes_.push_back(product(graph.shape(output.value)) *
                            size_in_bytes(graph.dtype(output.value)));
  }
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    const plan::Step& step = plan.steps[i];
    steps_.push_back({routines.at(i), step.kernel.task_count(), step.kernel.multiply_adds(),
                      step.buffers, step.origins});
  }
}

std::shared_ptr<const Executable::Binding> Executable::bind(std::span<const int64_t> sizes) const {
  if (auto last = last_binding_.load(); last && std::ranges::equal(last->sizes, sizes)) return last;

  require(sizes.size() == symbols_.size(), "{} sizes were given for {} symbols", sizes.size(),
          symbols_.size());
  for (size_t id = 0; id < sizes.size(); ++id) {
    const Range range = symbols_[id].range;
    require(sizes[id] >= range.low, "the size s{} is {}, below its least of {}", id, sizes[id],
            range.low);
    require(sizes[id] <= range.high, "the size s{} is {}, above its most of {}", id, sizes[id],
            range.high);
  }
  for (const auto& [slack, what] : checks_) {
    if (slack.evaluate(sizes) >= 0) continue;
    fail(ErrorKind::Invalid, "the sizes {} do not suit {}: {} must not be negative",
         to_string(Shape(sizes.begin(), sizes.end())), what, slack.to_string());
  }

  auto binding = std::make_shared<Binding>();
  binding->sizes.assign(sizes.begin(), sizes.end());
  const plan::ArenaLayout layout = lay_out_arena(lifetimes_, sizes);
  binding->arena_bytes = layout.bytes;
  binding->offsets.resize(buffers_.size());
  for (size_t i = 0; i < lifetimes_.size(); ++i)
    binding->offsets[lifetimes_[i].buffer] = layout.offsets[i];
  for (const Step& step : steps_) {
    binding->tasks.push_back(step.tasks.evaluate(sizes));
    binding->most_tasks = std::max(binding->most_tasks, binding->tasks.back());
    const int64_t scratch =
        checked::round_up(step.routine.scratch_bytes.evaluate(sizes), cache_line_bytes);
    binding->scratch_bytes = std::max(binding->scratch_bytes, scratch);
  }
  last_binding_.store(binding);
  return binding;
}

int64_t Executable::arena_bytes(std::span<const int64_t> sizes) const {
  return bind(sizes)->arena_bytes;
}

void Executable::run(std::span<const int64_t> sizes, std::span<const void* const> inputs,
                     std::span<void* const> outputs, int threads,
                     std::vector<StepTime>* times) const {
  require(inputs.size() == inputs_, "{} inputs were given, not {}", inputs.size(), inputs_);
  require(outputs.size() == output_bytes_.size(), "{} outputs were given, not {}", outputs.size(),
          output_bytes_.size());
  const std::shared_ptr<const Binding> binding = bind(sizes);
  threads = static_cast<int>(std::clamp<int64_t>(threads, 1, binding->most_tasks));
  std::byte* arena = working_memory(
      checked::add(binding->arena_bytes, checked::multiply(binding->scratch_bytes, threads)));

  for (size_t i = 0; i < outputs.size(); ++i)
    prefer_huge_pages(outputs[i], output_bytes_[i].evaluate(sizes));

  const auto address = [&](int id) -> void* {
    const plan::Buffer& buffer = buffers_[id];
    if (buffer.kind == plan::Buffer::Kind::Arena) return arena + binding->offsets[id];
    if (buffer.kind == plan::Buffer::Kind::Output) return outputs[buffer.position];
    return const_cast<void*>(inputs[buffer.position]);  // NOLINT(*-const-cast): it is only read
  };
  std::vector<void*> slots;
  for (const Step& step : steps_) {
    for (size_t slot = 0; slot < step.buffers.size(); ++slot) {
      slots.push_back(static_cast<std::byte*>(address(step.buffers[slot])) + step.origins[slot]);
    }
  }
  std::vector<Launch> launches;
  launches.reserve(steps_.size());
  for (size_t i = 0, first = 0; i < steps_.size(); first += steps_[i++].buffers.size()) {
    launches.push_back({steps_[i].routine.code->function, &slots[first], binding->tasks[i]});
  }

  std::vector<double> seconds(times != nullptr ? steps_.size() : 0);
  const uint32_t faults =
      run_launches(launches, sizes.data(), {arena + binding->arena_bytes, binding->scratch_bytes},
                   threads, seconds);
  for (size_t i = 0; times != nullptr && i < steps_.size(); ++i) {
    const Step& step = steps_[i];
    times->push_back(
        {step.routine.text, binding->tasks[i], step.multiply_adds.evaluate(sizes), seconds[i]});
  }
  if ((faults & static_cast<uint32_t>(jit::Fault::IndexRange)) != 0) {
    fail(ErrorKind::IndexRange, "index out of range");
  }
  if ((faults & static_cast<uint32_t>(jit::Fault::DivisionByZero)) != 0) {
    fail(ErrorKind::DivisionByZero, "ZeroDivisionError: an integer was divided by zero");
  }
}

}  // namespace vitrify::runtime

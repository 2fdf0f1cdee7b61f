#include "compiler/tuner.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>
#include <fstream>
#include <sstream>

#include "base/disk_cache.h"
#include "base/fork.h"
#include "base/interruption.h"
#include "base/text.h"
#include "codegen/version.h"
#include "cpu/device/launch.h"
#include "cpu/device/memory.h"
#include "cpu/emit/generate.h"
#include "cpu/schedule/schedule.h"
#include "cpu/select/convolution.h"
#include "graph/print.h"

namespace vitrify {
namespace {

/// Part of the key of cached timings. Raise it when a change to the planner or the generators could
/// reorder alternatives that still print the same.
constexpr int timings_version = 2;
/// Each alternative counts with its best round, which other processes disturbed least.
constexpr int rounds = 5;
/// Writing this much leaves nothing else in the caches of most processors.
constexpr size_t sweep_bytes = 64 << 20;
/// A smaller gain over the default schedule may be noise.
constexpr double least_gain = 0.02;
/// In multiply-adds: about a tenth of a millisecond.
constexpr int64_t least_tuned_work = 1 << 22;

/// What the system says of the processor's make and model, since a cache may serve several.
const std::string& host_processor() {
  const ForkGuard guard;  // A static variable is initialised under a lock.
  static const std::string description = [] {
    std::ifstream facts("/proc/cpuinfo");
    std::string found;
    for (std::string line; std::getline(facts, line) && !line.empty();) {
      for (const std::string_view field : {"cpu family", "model", "CPU implementer", "CPU part"}) {
        if (line.starts_with(field)) found += line;
      }
    }
    return found;
  }();
  return description;
}

/// Zeros are valid indices, and as quick to multiply as any numbers.
struct Zeros : cpu::Block {
  explicit Zeros(size_t bytes) : Block(bytes + 1) { touch(); }
  ~Zeros() override { runtime::forget_weights(data(), size()); }
  Zeros(const Zeros&) = delete;
  Zeros& operator=(const Zeros&) = delete;

  void touch() const { std::memset(data(), 0, size()); }
};

using runtime::span_in_bytes;

int64_t span_in_bytes(const Graph& graph, const Buffer& buffer) {
  if (buffer.kind == Buffer::Kind::Arena) return graph.estimate(buffer.bytes);
  if (buffer.kind == Buffer::Kind::Output) {
    const Output& output = graph.outputs()[buffer.position];
    return span_in_bytes(graph, output.value, output.strides);
  }
  const Input& input = graph.inputs()[buffer.position];
  return span_in_bytes(graph, input.value, input.strides);
}

/// A graph of one convolution, on a channels-last input of the typical size.
Graph alone(const Graph& graph, Value convolution, const cpu::Target& target,
            std::optional<cpu::WinogradVariant> variant) {
  const Node& node = graph[convolution];
  const auto channels_last = [](const Shape& shape) {
    return Shape{product(std::span(shape).last(3)), 1, shape[1] * shape[3], shape[1]};
  };
  Type images = graph[node.operands[0]].type;
  for (Extent& size : images.shape) size = graph.estimate(size);
  const Type& filters = graph[node.operands[1]].type;
  Graph layer;
  const Value input = layer.add_input(images, channels_last(images.shape));
  const Value weights =
      layer.add_input(filters, row_major_strides(filters.shape), /*is_weight=*/true);
  const Value result =
      cpu::convolve(layer, target, *node.as<op::Convolution>(), input, weights, variant);
  layer.add_output(result, channels_last(layer.shape(result)));
  return layer;
}

}  // namespace

struct Tuner::Trial {
  std::deque<Zeros> weights;
  std::deque<Zeros> activations;  ///< An earlier step would have left these in the caches.
  std::vector<std::function<void()>> alternatives;
};

std::vector<double> Tuner::times(const std::string& subject,
                                 const std::function<Trial()>& prepare) {
  const Digest key = digest(fmt::format(
      "timings {} with LLVM {} on {} with {}, caches of {} and {}, {} threads of {}\n{}",
      timings_version, codegen::llvm_version(), host_processor(), target_.isa.name,
      target_.l1_bytes, target_.l2_bytes, threads_, target_.cores, subject));
  std::vector<double>& seconds = known_[key];
  if (!seconds.empty()) return seconds;
  std::istringstream stored(disk_cache::find(key).value_or(""));
  for (double entry = 0; stored >> entry;) seconds.push_back(entry);
  if (!seconds.empty()) return seconds;

  const Trial trial = prepare();
  const Zeros sweep(sweep_bytes);
  seconds.assign(trial.alternatives.size(), std::numeric_limits<double>::max());
  for (int round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < seconds.size(); ++i) {
      allow_interruption();
      // Not `memset`, which bypasses the caches at this size.
      for (size_t line = 0; line < sweep_bytes; line += cache_line_bytes)
        sweep.data()[line] ^= std::byte{1};
      for (const Zeros& activation : trial.activations) activation.touch();
      const auto start = std::chrono::steady_clock::now();
      trial.alternatives[i]();
      const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
      seconds[i] = std::min(seconds[i], took.count());
    }
  }
  timed_ += static_cast<int>(seconds.size());
  disk_cache::insert(key, join(seconds, " ", [](double each) { return fmt::format("{}", each); }));
  return seconds;
}

std::vector<double> Tuner::time_graphs(const std::vector<Graph>& graphs) {
  return times(join(graphs, "", [](const Graph& graph) { return to_string(graph); }), [&] {
    Trial trial;
    std::vector<runtime::Argument> inputs;
    std::vector<void*> outputs;
    for (const Graph& graph : graphs) {
      const auto add = [&](std::deque<Zeros>& blocks, const auto& tensor) {
        return blocks.emplace_back(span_in_bytes(graph, tensor.value, tensor.strides)).data();
      };
      while (inputs.size() < graph.inputs().size()) {
        const Input& input = graph.inputs()[inputs.size()];
        inputs.push_back({add(input.is_weight ? trial.weights : trial.activations, input)});
      }
      while (outputs.size() < graph.outputs().size()) {
        outputs.push_back(add(trial.activations, graph.outputs()[outputs.size()]));
      }
      trial.alternatives.emplace_back(
          [=, this, count = graph.inputs().size(), program = compile(graph, target_).program] {
            cpu::Device device(threads_);
            program->run(device, {{}, std::span(inputs).first(count), outputs});
          });
    }
    return trial;
  });
}

std::vector<double> Tuner::time_convolution(const Graph& graph, Value convolution,
                                            const std::vector<cpu::WinogradVariant>& variants) {
  std::vector<Graph> layers{alone(graph, convolution, target_, std::nullopt)};
  for (const auto& each : variants) layers.push_back(alone(graph, convolution, target_, each));
  return time_graphs(layers);
}

void Tuner::tune(const Graph& graph, cpu::Plan& plan) {
  const Integers& sizes = graph.hints();
  for (cpu::Step& step : plan.steps) {
    if (!step.is_kernel()) {
      for (auto& region : step.regions()) tune(*region.graph, region.plan);
      continue;
    }
    if (graph.estimate(summarize(step.kernel()).multiply_adds) < least_tuned_work) continue;
    const std::vector<cpu::ScheduledKernel> kernels =
        cpu::schedules_to_try(step.kernel(), target_, sizes);
    if (kernels.size() < 2) continue;

    const auto prepare = [&] {
      Trial trial;
      std::vector<void*> slots;
      for (size_t slot = 0; slot < step.buffers.size(); ++slot) {
        const Buffer& buffer = plan.buffers[step.buffers[slot]];
        const bool is_weight =
            buffer.kind == Buffer::Kind::Input && graph.inputs()[buffer.position].is_weight;
        std::deque<Zeros>& blocks = is_weight ? trial.weights : trial.activations;
        slots.push_back(blocks.emplace_back(span_in_bytes(graph, buffer)).data() +
                        step.origins[slot]);
      }
      for (const cpu::ScheduledKernel& kernel : kernels) {
        allow_interruption();
        const ForkGuard guard;  // LLVM has locks of its own.
        cpu::Generated generated = cpu::generate(kernel, target_);
        const int64_t scratch = cpu::scratch_spacing(graph.estimate(generated.scratch_bytes));
        const int64_t tasks = graph.estimate(kernel.task_count());
        trial.alternatives.emplace_back(
            [=, this, code = cpu::load(std::move(generated.module)).code] {
              const cpu::Launch launch{code->function, slots.data(), tasks};
              cpu::run_launches({&launch, 1}, sizes.data(),
                                {cpu::working_memory(scratch * threads_), scratch}, threads_);
            });
      }
      return trial;
    };
    const std::string subject =
        join(kernels, "", [](const cpu::ScheduledKernel& kernel) { return to_string(kernel); });
    std::vector<double> seconds =
        times(to_string(Shape(sizes.begin(), sizes.end())) + subject, prepare);
    seconds.front() *= 1 - least_gain;
    step.kernel() = kernels.at(std::ranges::min_element(seconds) - seconds.begin());
  }
}

}  // namespace vitrify

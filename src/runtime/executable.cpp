#include "runtime/executable.h"

#include <algorithm>
#include <chrono>
#include <map>

#include "base/checked.h"
#include "base/fork.h"
#include "runtime/interruption.h"
#include "runtime/launch.h"
#include "runtime/memory.h"

namespace vitrify::runtime {
namespace {

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// For one thread.
int64_t count_scratch_bytes(const Routine& routine, std::span<const int64_t> sizes) {
  return checked::round_up(routine.scratch_bytes.evaluate(sizes), cache_line_bytes);
}

}  // namespace

struct Executable::Binding {
  std::vector<int64_t> sizes;
  std::vector<int64_t> offsets;                                      ///< In the arena, by buffer.
  std::vector<int64_t> tasks;                                        ///< By step.
  std::vector<std::vector<std::shared_ptr<const Binding>>> regions;  ///< By step.
  int64_t regions_offset = 0;  ///< Where in the arena that of a running region starts.
  // These two cover the regions too.
  int64_t arena_bytes = 0;
  int64_t scratch_bytes = 0;
};

class Executable::Frame {
 public:
  Frame(const Executable& owner, const Binding& binding, std::span<const void* const> inputs,
        std::span<void* const> outputs, std::byte* arena)
      : steps_(owner.steps_), binding_(binding), arena_(arena) {
    const auto address = [&](int id) -> void* {
      const plan::Buffer& buffer = owner.buffers_[id];
      if (buffer.kind == plan::Buffer::Kind::Arena) {
        if (!is_lent_) return arena + binding.offsets[id];
        return lent_.try_emplace(id, buffer.bytes.evaluate(binding.sizes)).first->second.data();
      }
      if (buffer.kind == plan::Buffer::Kind::Output) return outputs[buffer.position];
      // NOLINTNEXTLINE(*-const-cast): it is written only if the graph says that it overwrites it
      return const_cast<void*>(inputs[buffer.position]);
    };
    for (const Step& step : steps_) {
      for (size_t slot = 0; slot < step.buffers.size(); ++slot) {
        slots_.push_back(static_cast<std::byte*>(address(step.buffers[slot])) + step.origins[slot]);
      }
    }
    launches_.reserve(steps_.size());
    for (size_t i = 0, first = 0; i < steps_.size(); first += steps_[i++].buffers.size()) {
      const auto& code = steps_[i].routine.code;
      launches_.push_back({code ? code->function : nullptr, &slots_[first], binding.tasks[i]});
    }
  }

  /// The kernels between two branches or loops share one parallel region.
  void run(Scratch scratch, int threads, std::vector<StepTime>* times) const {
    for (size_t begin = 0; begin < steps_.size();) {
      size_t end = begin;
      while (end < steps_.size() && steps_[end].regions.empty()) ++end;
      if (is_lent_) {
        for (size_t step = begin; step < end; ++step) run_on_lent_scratch(step, threads, times);
      } else if (end > begin) {
        run_kernels(begin, end, scratch, threads, times);
      }
      if (end < steps_.size()) run_regions(end, scratch, threads, times);
      begin = end + 1;
    }
  }

 private:
  void run_kernels(size_t begin, size_t end, Scratch scratch, int threads,
                   std::vector<StepTime>* times) const {
    const std::span launches = std::span(launches_).subspan(begin, end - begin);
    // All or one: OpenMP ends the threads that a smaller team leaves out.
    if (std::ranges::max(launches, {}, &Launch::tasks).tasks < 2) threads = 1;
    std::vector<double> seconds(times != nullptr ? launches.size() : 0);
    double start = times != nullptr ? now() : 0;
    const uint32_t faults =
        run_launches(launches, binding_.sizes.data(), scratch, threads, seconds);
    for (size_t i = begin; times != nullptr && i < end; ++i) {
      times->push_back({steps_[i].routine.text, binding_.tasks[i],
                        steps_[i].multiply_adds.evaluate(binding_.sizes), seconds[i - begin],
                        steps_[i].number, start});
      start += seconds[i - begin];
    }
    if ((faults & static_cast<uint32_t>(jit::Fault::IndexRange)) != 0) {
      fail(ErrorKind::IndexRange, "index out of range");
    }
    if ((faults & static_cast<uint32_t>(jit::Fault::DivisionByZero)) != 0) {
      fail(ErrorKind::DivisionByZero, "ZeroDivisionError: an integer was divided by zero");
    }
  }

  void run_on_lent_scratch(size_t step, int threads, std::vector<StepTime>* times) const {
    const int64_t bytes = count_scratch_bytes(steps_[step].routine, binding_.sizes);
    const Block block(bytes * threads);
    run_kernels(step, step + 1, {block.data(), bytes}, threads, times);
  }

  void run_regions(size_t step, Scratch scratch, int threads, std::vector<StepTime>* times) const {
    const std::span<void* const> slots(launches_[step].buffers, steps_[step].buffers.size());
    const auto holds = [&] { return *static_cast<const uint8_t*>(slots[0]) != 0; };
    const auto frame = [&](size_t side, std::span<void* const> tensors) {
      const Executable& region = *steps_[step].regions[side];
      return Frame(region, *binding_.regions[step][side], tensors.first(region.inputs_),
                   tensors.subspan(region.inputs_), arena_ + binding_.regions_offset);
    };
    if (steps_[step].regions.size() == 2) {
      frame(holds() ? 0 : 1, slots.subspan(1)).run(scratch, threads, times);
      return;
    }
    const Frame body = frame(0, slots);
    while (holds()) {
      allow_interruption();
      body.run(scratch, threads, times);
    }
  }

  const std::vector<Step>& steps_;
  const Binding& binding_;
  std::byte* arena_;
  std::vector<void*> slots_;
  std::vector<Launch> launches_;
  bool is_lent_ = Lending::is_on();
  std::map<int, Block> lent_;  ///< By buffer, in place of the arena.
};

Executable::Executable(const Graph& graph, const plan::Plan& plan, const Linker& link,
                       int first_number)
    : symbols_(graph.symbols()),
      checks_(graph.checks()),
      inputs_(graph.inputs().size()),
      buffers_(plan.buffers),
      lifetimes_(find_lifetimes(plan)) {
  for (const Output& output : graph.outputs()) {
    output_bytes_.push_back(product(graph.shape(output.value)) *
                            size_in_bytes(graph.dtype(output.value)));
  }
  for (int number = first_number; const plan::Step& step : plan.steps) {
    steps_.push_back({step.regions.empty() ? link(step.kernel) : Routine(),
                      step.kernel.task_count(), step.kernel.multiply_adds(), step.buffers,
                      step.origins, number});
    if (step.regions.empty()) ++number;
    for (const plan::PlannedRegion& region : step.regions) {
      steps_.back().regions.push_back(
          std::make_shared<Executable>(*region.graph, region.plan, link, number));
      plan::for_each_kernel(region.plan, [&](const plan::Kernel& /*kernel*/) { ++number; });
    }
  }
}

std::shared_ptr<const Executable::Binding> Executable::bind(std::span<const int64_t> sizes) const {
  const ForkGuard guard;  // An atomic `shared_ptr` has a lock inside.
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
  binding->arena_bytes = binding->regions_offset = layout.bytes;
  binding->offsets.resize(buffers_.size());
  for (size_t i = 0; i < lifetimes_.size(); ++i)
    binding->offsets[lifetimes_[i].buffer] = layout.offsets[i];
  for (const Step& step : steps_) {
    binding->tasks.push_back(step.tasks.evaluate(sizes));
    const int64_t scratch = count_scratch_bytes(step.routine, sizes);
    binding->scratch_bytes = std::max(binding->scratch_bytes, scratch);
    binding->regions.emplace_back();
    for (const auto& region : step.regions) {
      const Binding& inner = *binding->regions.back().emplace_back(region->bind(sizes));
      binding->scratch_bytes = std::max(binding->scratch_bytes, inner.scratch_bytes);
      binding->arena_bytes =
          std::max(binding->arena_bytes, checked::add(layout.bytes, inner.arena_bytes));
    }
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
  threads = std::max(threads, 1);
  const int64_t spacing = scratch_spacing(binding->scratch_bytes);
  std::byte* arena =
      working_memory(checked::add(binding->arena_bytes, checked::multiply(spacing, threads)));
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i] != nullptr) prefer_huge_pages(outputs[i], output_bytes_[i].evaluate(sizes));
  }
  const Scratch scratch{arena + binding->arena_bytes, spacing};
  Frame(*this, *binding, inputs, outputs, arena).run(scratch, threads, times);
}

}  // namespace vitrify::runtime

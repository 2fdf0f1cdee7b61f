#include "runtime/executable.h"

#include <algorithm>

#include "base/checked.h"
#include "base/fork.h"
#include "base/interruption.h"

namespace vitrify::runtime {
namespace {

/// Enough for the buckets of a server, or a pipeline's few shapes.
constexpr size_t most_bindings = 16;

}  // namespace

std::span<const std::shared_ptr<const Executable>> regions_of(const Command& each) {
  if (const auto* branch = std::get_if<command::Branch>(&each.action)) return branch->sides;
  if (const auto* loop = std::get_if<command::Repeat>(&each.action)) return {&loop->body, 1};
  return {};
}

struct Executable::Binding {
  std::vector<int64_t> sizes;
  std::shared_ptr<const ArenaLayout> layout;
  std::vector<int64_t> offsets;  ///< In the arena, by buffer.
  std::vector<int64_t> tasks;    ///< By command. A loop's are its trips.
  std::vector<std::vector<std::shared_ptr<const Binding>>> regions;  ///< By command.
  int64_t regions_offset = 0;  ///< Where in the arena that of a running region starts.
  // These two cover the regions too.
  int64_t arena_bytes = 0;
  int64_t scratch_bytes = 0;
  /// Whether a run has ended without a fault.
  mutable std::atomic<bool> has_passed = false;
};

class Executable::Frame {
 public:
  Frame(const Executable& owner, const Binding& binding, Device& device,
        std::span<const void* const> inputs, std::span<void* const> outputs, std::byte* arena,
        bool has_passed)
      : commands_(owner.commands_),
        binding_(binding),
        device_(device),
        arena_(arena),
        has_passed_(has_passed) {
    const bool isolates = device.isolates_buffers();
    const auto base = [&](const Place& place) -> void* {
      if (place.base == Place::Output) return outputs[place.number];
      // NOLINTNEXTLINE(*-const-cast): it is written only if the graph says that it overwrites it
      if (place.base == Place::Input) return const_cast<void*>(inputs[place.number]);
      if (!isolates) return arena + binding.offsets[place.number];
      std::shared_ptr<Memory>& own = isolated_[place.number];
      if (!own) own = device.allocate(owner.buffers_[place.number].bytes.evaluate(binding.sizes));
      return own->data();
    };
    slots_.reserve(owner.slots_.size());
    for (const Place& place : owner.slots_) {
      slots_.push_back(static_cast<std::byte*>(base(place)) + place.origin);
    }
    launches_.reserve(commands_.size());
    for (size_t i = 0, first = 0; i < commands_.size(); first += commands_[i++].buffers.size()) {
      const std::span slots = std::span(slots_).subspan(first, commands_[i].buffers.size());
      const auto* run = std::get_if<command::Run>(&commands_[i].action);
      launches_.push_back(run ? Launch{run->kernel.get(), slots, binding.tasks[i], run->number,
                                       has_passed && !run->faults_by_data, run->joins_previous}
                              : Launch{nullptr, slots, 0, 0});
    }
  }

  /// The kernels between two branches or loops go to the device together.
  void run() const {
    for (size_t begin = 0; begin < launches_.size();) {
      size_t end = begin;
      while (end < launches_.size() && launches_[end].kernel != nullptr) ++end;
      if (end > begin) device_.launch(std::span(launches_).subspan(begin, end - begin));
      if (end < launches_.size()) run_regions(end);
      begin = end + 1;
    }
  }

 private:
  void run_regions(size_t position) const {
    const std::span<void* const> slots = launches_[position].slots;
    const auto frame = [&](size_t side, std::span<void* const> tensors, bool has_passed) {
      const Executable& region = *regions_of(commands_[position])[side];
      return Frame(region, *binding_.regions[position][side], device_,
                   tensors.first(region.interface_.inputs),
                   tensors.subspan(region.interface_.inputs), arena_ + binding_.regions_offset,
                   has_passed);
    };
    const auto* loop = std::get_if<command::Repeat>(&commands_[position].action);
    // Where data steers, the run that passed may have gone another way.
    if (loop == nullptr)
      return frame(device_.read(slots[0]) ? 0 : 1, slots.subspan(1), false).run();
    const Frame body = frame(0, slots, has_passed_ && loop->trips);
    for (int64_t trip = 0; loop->trips ? trip < binding_.tasks[position] : device_.read(slots[0]);
         ++trip) {
      allow_interruption();
      body.run();
    }
  }

  const std::vector<Command>& commands_;
  const Binding& binding_;
  Device& device_;
  std::byte* arena_;
  bool has_passed_;
  std::vector<void*> slots_;
  std::vector<Launch> launches_;                     ///< By command.
  std::map<int, std::shared_ptr<Memory>> isolated_;  ///< By buffer, in place of the arena.
};

Interface Interface::of(const Graph& graph) {
  Interface own{graph.symbols(), graph.checks(), graph.inputs().size(), {}};
  for (const Output& output : graph.outputs()) {
    own.output_bytes.push_back(product(graph.shape(output.value)) *
                               size_in_bytes(graph.dtype(output.value)));
  }
  return own;
}

Executable::Executable(Interface interface, std::vector<Buffer> buffers,
                       std::vector<Command> commands)
    : interface_(std::move(interface)),
      buffers_(std::move(buffers)),
      commands_(std::move(commands)) {
  std::vector<std::vector<int>> uses;
  for (const Command& each : commands_) {
    // Commands that may run together count as one, so that their buffers share no memory.
    const auto* run = std::get_if<command::Run>(&each.action);
    if (run == nullptr || !run->joins_previous) uses.emplace_back();
    uses.back().insert(uses.back().end(), each.buffers.begin(), each.buffers.end());
    for (size_t slot = 0; slot < each.buffers.size(); ++slot) {
      const Buffer& buffer = buffers_[each.buffers[slot]];
      if (buffer.kind == Buffer::Kind::Arena) {
        slots_.push_back({Place::Arena, each.buffers[slot], each.origins[slot]});
      } else {
        slots_.push_back({buffer.kind == Buffer::Kind::Output ? Place::Output : Place::Input,
                          buffer.position, each.origins[slot]});
      }
    }
  }
  lifetimes_ = find_lifetimes(buffers_, uses);
}

void Executable::check(std::span<const int64_t> sizes) const {
  require(sizes.size() == interface_.symbols.size(), "{} sizes were given for {} symbols",
          sizes.size(), interface_.symbols.size());
  for (size_t id = 0; id < sizes.size(); ++id) {
    const Range range = interface_.symbols[id].range;
    require(sizes[id] >= range.low, "the size s{} is {}, below its least of {}", id, sizes[id],
            range.low);
    require(sizes[id] <= range.high, "the size s{} is {}, above its most of {}", id, sizes[id],
            range.high);
  }
  for (const auto& [slack, what] : interface_.checks) {
    if (slack.evaluate(sizes) >= 0) continue;
    fail(ErrorKind::Invalid, "the sizes {} do not suit {}: {} must not be negative",
         to_string(Shape(sizes.begin(), sizes.end())), what, slack.to_string());
  }
}

std::shared_ptr<const Executable::Binding> Executable::bind(std::span<const int64_t> sizes) const {
  const ForkGuard guard;  // An atomic `shared_ptr` has a lock inside.
  const std::shared_ptr<const Bindings> recent = recent_.load();
  for (const auto& known : *recent) {
    if (std::ranges::equal(known->sizes, sizes)) return known;
  }
  check(sizes);

  auto binding = std::make_shared<Binding>();
  binding->sizes.assign(sizes.begin(), sizes.end());
  binding->layout =
      lay_out_arena(lifetimes_, sizes, recent->empty() ? nullptr : recent->front()->layout);
  const ArenaLayout& layout = *binding->layout;
  binding->arena_bytes = binding->regions_offset = layout.bytes;
  binding->offsets.resize(buffers_.size());
  for (size_t i = 0; i < lifetimes_.size(); ++i) {
    binding->offsets[lifetimes_[i].buffer] = layout.offsets[i];
  }
  for (const Command& each : commands_) {
    int64_t& tasks = binding->tasks.emplace_back(0);
    if (const auto* run = std::get_if<command::Run>(&each.action)) {
      tasks = run->kernel->tasks.evaluate(sizes);
      binding->scratch_bytes =
          std::max(binding->scratch_bytes, run->kernel->scratch_bytes.evaluate(sizes));
    } else if (const auto* loop = std::get_if<command::Repeat>(&each.action); loop && loop->trips) {
      tasks = loop->trips->evaluate(sizes);
    }
    binding->regions.emplace_back();
    for (const auto& region : regions_of(each)) {
      const Binding& inner = *binding->regions.back().emplace_back(region->bind(sizes));
      binding->scratch_bytes = std::max(binding->scratch_bytes, inner.scratch_bytes);
      binding->arena_bytes =
          std::max(binding->arena_bytes, checked::add(layout.bytes, inner.arena_bytes));
    }
  }
  Bindings newer{binding};
  std::copy_n(recent->begin(), std::min(recent->size(), most_bindings - 1),
              std::back_inserter(newer));
  recent_.store(std::make_shared<const Bindings>(std::move(newer)));
  return binding;
}

int64_t Executable::arena_bytes(std::span<const int64_t> sizes) const {
  return bind(sizes)->arena_bytes;
}

bool Executable::uses_input(int position) const {
  return std::ranges::any_of(slots_, [&](const Place& place) {
    return place.base == Place::Input && place.number == position;
  });
}

void Executable::run(Device& device, std::span<const int64_t> sizes,
                     std::span<const void* const> inputs, std::span<void* const> outputs) const {
  require(inputs.size() == interface_.inputs, "{} inputs were given, not {}", inputs.size(),
          interface_.inputs);
  require(outputs.size() == interface_.output_bytes.size(), "{} outputs were given, not {}",
          outputs.size(), interface_.output_bytes.size());
  const std::shared_ptr<const Binding> binding = bind(sizes);
  std::byte* arena = device.begin(binding->sizes, binding->arena_bytes, binding->scratch_bytes);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i] != nullptr)
      device.will_fill(outputs[i], interface_.output_bytes[i].evaluate(sizes));
  }
  Frame(*this, *binding, device, inputs, outputs, arena, binding->has_passed).run();
  if (device.end()) binding->has_passed = true;
}

}  // namespace vitrify::runtime

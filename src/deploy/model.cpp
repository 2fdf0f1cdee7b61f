#include "deploy/model.h"

#include <algorithm>
#include <mutex>
#include <optional>
#include <random>

#include "base/error.h"
#include "base/text.h"
#include "cpu/device/memory.h"
#include "cpu/device/parallel.h"
#include "deploy/loaded.h"
#include "deploy/overlap.h"
#include "deploy/staging.h"
#include "graph/print.h"

namespace vitrify::deploy {
namespace {

int or_available(int threads) {
  require(threads >= 0, "the number of threads is {}", threads);
  return threads > 0 ? threads : cpu::available_threads();
}

void require_memory(const file::View& view, std::string_view kind, const std::string& name) {
  require(view.strides.empty() || view.strides.size() == view.shape.size(),
          "the {} '{}' needs one stride for each axis", kind, name);
  require(view.data != nullptr || file::count_bytes(view.dtype, view.shape) == 0,
          "the {} '{}' has elements but no memory", kind, name);
}

void stage_inputs(Staging& staging, const Signature& signature,
                  std::span<const file::View> inputs) {
  for (size_t i = 0; const Port& port : signature.inputs()) {
    require_memory(inputs[i], "input", port.name);
    staging.add(inputs[i++], port.is_written ? Staging::Use::Update : Staging::Use::Read);
  }
  require_apart(signature, inputs);
}

/// The lock on a model's state, and a guard, so that no forked child sees half of an update.
struct StateUpdate {
  explicit StateUpdate(AbandonableMutex& mutex) : lock(mutex) {}

  std::scoped_lock<AbandonableMutex> lock;
  ForkGuard guard;
};

/// Runs an entry's segments. A result whose slot has no address gets an array, on the device.
std::map<int, file::Array> run_segments(const file::Entry& entry, const Weights::Bound& bound,
                                        std::vector<const void*> slots, Integers sizes,
                                        runtime::Device& device) {
  std::map<int, file::Array> arrays;
  for (size_t number = 0; number < bound.code->segments.size(); ++number) {
    const Segment& segment = bound.code->segments[number];
    std::vector<const void*> inputs;
    inputs.reserve(segment.inputs.size() + bound.prepared[number].size());
    for (const int slot : segment.inputs) inputs.push_back(slots[slot]);
    inputs.insert(inputs.end(), bound.prepared[number].begin(), bound.prepared[number].end());
    std::vector<void*> outputs;
    for (const Output& output : segment.graph.outputs()) {
      const int slot = segment.outputs[outputs.size()];
      if (!output.overwrites && slots[slot] == nullptr) {
        const auto& [dtype, shape] = segment.graph[output.value].type;
        const Integers own = file::evaluate(shape, sizes);
        arrays[slot] = as_array(device.allocate(file::count_bytes(dtype, own)), dtype, own);
        slots[slot] = arrays[slot].bytes.data();
      }
      // NOLINTNEXTLINE(*-const-cast): it is the caller's output, or was just allocated
      outputs.push_back(output.overwrites ? nullptr : const_cast<void*>(slots[slot]));
    }
    bound.code->programs[number]->main().run(device, sizes, inputs, outputs);
    for (const auto& [symbol, slot] : segment.measures) {
      device.copy(&sizes[symbol], slots[slot], sizeof(int64_t));
      device.wait();
      const int64_t size = sizes[symbol];
      const Range range = entry.graph.symbols()[symbol].range;
      require(size >= range.low && size <= range.high,
              "the data make the size '{}' {}, which the model does not take",
              entry.symbols[symbol], size);
    }
  }
  return arrays;
}

}  // namespace

struct Model::State {
  /// Where an entry's inputs come from, by slot, but for its weights.
  struct Feeds {
    std::vector<size_t> given;
    std::vector<std::pair<size_t, void*>> state;
    std::optional<size_t> random;
  };

  explicit State(const Loaded& loaded) : site(loaded.site()) {
    const std::shared_ptr<const Weights> weights = loaded.weights();
    for (const std::string& name : loaded.state_names()) {
      blocks.emplace(name,
                     site.open_for_upkeep(1)->allocate(weights->tensors.at(name).bytes.size()));
    }
    load(weights->tensors);
    for (const file::Entry& entry : loaded.archive().entries) {
      Feeds& own = feeds.emplace_back();
      for (size_t slot = 0; const std::string& name : entry.inputs) {
        if (name == entry.random) {
          own.random = slot;
        } else if (blocks.contains(name)) {
          own.state.emplace_back(slot, blocks.at(name)->data());
        } else if (!weights->tensors.contains(name)) {
          own.given.push_back(slot);
        }
        ++slot;
      }
    }
  }

  void load(const Arrays& tensors) const {
    if (blocks.empty()) return;
    const auto device = site.open_for_upkeep(1);
    for (const auto& [name, block] : blocks) {
      if (!tensors.contains(name)) continue;
      const file::Bytes& bytes = tensors.at(name).bytes;
      device->copy(block->data(), bytes.data(), bytes.size());
    }
    device->wait();
  }

  Arrays copy(const Weights& current) const {
    Arrays copies;
    const auto device = site.open_for_upkeep(1);
    for (const auto& [name, block] : blocks) {
      const file::Array& first = current.tensors.at(name);
      device->copy((copies[name] = allocate(first.dtype, first.shape)).view().data, block->data(),
                   first.bytes.size());
    }
    device->wait();
    return copies;
  }

  file::Array draw(const Integers& shape) {
    file::Array words = allocate(DType::I32, shape);
    const StateUpdate update(mutex);
    if (!generator) generator.emplace(std::random_device()());
    std::generate_n(static_cast<uint32_t*>(words.view().data), shape[0], std::ref(*generator));
    return words;
  }

  Site& site;
  std::map<std::string, std::shared_ptr<runtime::Memory>> blocks;
  std::vector<Feeds> feeds;  ///< By entry.
  std::optional<std::mt19937> generator;
  AbandonableMutex mutex;
};

file::Archive open(const std::filesystem::path& path, const file::FilesHook& on_files) {
  const file::Bytes bytes = file::Bytes::snapshot(path);
  try {
    return file::read_archive(bytes, on_files);
  } catch (const Error& error) {
    fail(error.kind(), "cannot load {}: {}", path.string(), error.what());
  }
}

file::Array allocate(DType dtype, const Integers& shape) {
  return as_array(std::make_shared<cpu::Block>(file::count_bytes(dtype, shape)), dtype, shape);
}

Model::Model(file::Archive archive, int threads, std::string_view device, bool is_lazy)
    : Model(std::make_shared<Loaded>(std::move(archive), Site::named(device))) {
  if (!is_lazy) loaded_->weights_with(0, or_available(threads));
}

Model::Model(std::shared_ptr<Loaded> loaded)
    : loaded_(std::move(loaded)), state_(std::make_unique<State>(*loaded_)) {}

Model::~Model() = default;

std::unique_ptr<Model> Model::session() const { return std::unique_ptr<Model>(new Model(loaded_)); }

Site& Model::site() const { return loaded_->site(); }

const std::vector<file::Entry>& Model::entries() const { return loaded_->archive().entries; }

size_t Model::find_entry(std::string_view name) const { return file::find_entry(entries(), name); }

const std::map<std::string, file::Bytes>& Model::files() const { return loaded_->archive().files; }

const Signature& Model::signature(size_t entry) const { return loaded_->signature(entry); }

CompileReport Model::report(const CallOptions& options) const {
  const auto weights = loaded_->weights_with(options.entry, or_available(options.threads));
  return weights->entries[options.entry].code->report;
}

int64_t Model::prepared_bytes() const {
  const std::shared_ptr<const Weights> weights = loaded_->weights();
  int64_t bytes = 0;
  for (const auto& [key, memory] : weights->prepared) bytes += static_cast<int64_t>(memory->size());
  return bytes;
}

std::unique_ptr<runtime::Device> Model::open_device(CallOptions options) const {
  options.threads = or_available(options.threads);
  return site().open(options, reinterpret_cast<uint64_t>(state_.get()));
}

void Model::run(std::span<const file::View> inputs, std::span<const file::View> outputs,
                const CallOptions& options) {
  const Signature& ports = signature(options.entry);
  const Integers sizes = ports.bind(inputs);
  require(outputs.size() == ports.outputs().size(), "the program has {} outputs, not {}",
          ports.outputs().size(), outputs.size());
  const std::unique_ptr<runtime::Device> device = open_device(options);
  Staging staging(site(), *device);
  stage_inputs(staging, ports, inputs);
  for (size_t i = 0; const Port& port : ports.outputs()) {
    const Integers shape = ports.output_shape(i, sizes);
    const file::View& output = outputs[i++];
    if (output.dtype != port.type.dtype || output.shape != shape) {
      fail(ErrorKind::Invalid, "the output '{}' is {}, but must be {}", port.name,
           file::describe(output.dtype, output.shape), file::describe(port.type.dtype, shape));
    }
    require_memory(output, "output", port.name);
    staging.add(output, Staging::Use::Write);
  }
  execute(sizes, staging.enter(), options, *device);
  staging.leave();
}

std::vector<file::Array> Model::call(std::span<const file::View> inputs,
                                     const CallOptions& options) {
  const Signature& ports = signature(options.entry);
  const Integers sizes = ports.bind(inputs);
  const std::unique_ptr<runtime::Device> device = open_device(options);
  Staging staging(site(), *device);
  stage_inputs(staging, ports, inputs);
  std::vector<void*> addresses = staging.enter();
  addresses.resize(inputs.size() + ports.outputs().size());
  std::vector<file::Array> outputs = execute(sizes, addresses, options, *device);
  staging.leave();
  if (!site().ordinal()) return outputs;
  // The call's own memory belongs to its stream.
  for (file::Array& output : outputs) {
    file::Array kept = options.keeps_outputs_there ? site().allocate(output.dtype, output.shape)
                                                   : allocate(output.dtype, output.shape);
    device->copy(kept.view().data, output.bytes.data(), output.bytes.size());
    output = std::move(kept);
  }
  device->wait();
  return outputs;
}

std::vector<file::Array> Model::execute(Integers sizes, std::span<void* const> addresses,
                                        const CallOptions& options, runtime::Device& device) {
  const int threads = or_available(options.threads);
  const file::Entry& entry = entries()[options.entry];
  const State::Feeds& feeds = state_->feeds[options.entry];
  std::shared_ptr<const Weights> weights = loaded_->weights_with(options.entry, threads);
  file::Array words;
  if (feeds.random) {
    words = state_->draw(
        file::evaluate(entry.graph.shape(entry.graph.inputs()[*feeds.random].value), sizes));
  }
  if (feeds.random && site().ordinal()) {
    // The driver has read memory that is not pinned by the time that it returns.
    const file::Array there =
        as_array(device.allocate(words.bytes.size()), words.dtype, words.shape);
    device.copy(there.view().data, words.bytes.data(), words.bytes.size());
    words = there;
  }
  std::optional<StateUpdate> update;
  if (!feeds.state.empty()) {
    update.emplace(state_->mutex);
    // A refit changes the weights and the state together.
    weights = loaded_->weights();
  }

  const Weights::Bound& bound = weights->entries[options.entry];
  std::vector<const void*> slots = bound.slots;
  if (feeds.random) slots[*feeds.random] = words.bytes.data();
  for (const auto& [slot, block] : feeds.state) slots[slot] = block;
  for (size_t i = 0; i < feeds.given.size(); ++i) slots[feeds.given[i]] = addresses[i];
  const auto first = static_cast<int>(entry.inputs.size());
  std::ranges::copy(addresses.subspan(feeds.given.size()), slots.begin() + first);

  std::vector<file::Array> outputs;
  for (auto& [slot, array] :
       run_segments(entry, bound, std::move(slots), std::move(sizes), device)) {
    if (slot < first + std::ssize(entry.outputs)) outputs.push_back(std::move(array));
  }
  // The next call's turn at the state may be on another stream.
  if (update) device.wait();
  return outputs;
}

void Model::seed(uint64_t seed) {
  const StateUpdate update(state_->mutex);
  state_->generator.emplace(static_cast<uint32_t>(seed));
}

std::map<std::string, Type> Model::refittable() const {
  std::map<std::string, Type> types;
  const std::shared_ptr<const Weights> weights = loaded_->weights();
  for (const auto& [name, array] : weights->tensors) {
    types[name] = file::type_of(array.dtype, array.shape);
  }
  for (const auto& [graph, uses] : loaded_->archive().encoders) {
    for (const auto& [sources, result] : uses) {
      types.erase(result);
      for (size_t i = 0; const std::string& name : sources) {
        types[name] = graph[graph.inputs()[i++].value].type;
      }
    }
  }
  for (const auto& [alias, name] : loaded_->archive().aliases) {
    if (types.contains(name)) types[alias] = types[name];
  }
  return types;
}

void Model::refit(const NamedViews& tensors, int threads) {
  threads = or_available(threads);
  const std::map<std::string, Type> types = refittable();
  const auto& aliases = loaded_->archive().aliases;
  Arrays given;
  for (const auto& [name, view] : tensors) {
    if (!types.contains(name)) {
      std::vector<std::string_view> names;
      for (const auto& known : types) names.push_back(known.first);
      fail(ErrorKind::Invalid, "the program has no weight '{}'{}", name,
           names.empty() ? "" : fmt::format("; did you mean '{}'?", nearest(name, names)));
    }
    require(types.at(name) == file::type_of(view.dtype, view.shape),
            "the weight '{}' is {}, but must be {}", name, file::describe(view.dtype, view.shape),
            to_string(types.at(name)));
    require_memory(view, "weight", name);
    require(!site().is_on_card(view.data), "the weight '{}' must be in the host's memory", name);
    const file::Array array = file::Array::borrow(view);
    const std::string& first = aliases.contains(name) ? aliases.at(name) : name;
    const file::Bytes& kept = given.emplace(first, array).first->second.bytes;
    require(kept.data() == array.bytes.data() || kept.text() == array.bytes.text(),
            "the program ties '{}' to other weights, but their new values differ", name);
  }

  const auto change = [&](const Arrays& old) {
    Arrays changed = encode(loaded_->archive().encoders, given, old, threads);
    for (const auto& [name, array] : given) {
      if (old.contains(name)) changed.emplace(name, file::Array::copy(array.view()));
    }
    return changed;
  };
  const auto publish = [&](const Arrays& changed, const std::function<void()>& commit) {
    const StateUpdate update(state_->mutex);
    state_->load(changed);
    commit();
  };
  loaded_->replace(change, publish, threads);
}

std::map<std::string, file::Array> Model::state() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->copy(*loaded_->weights());
}

void Model::reset_state() {
  const StateUpdate update(state_->mutex);
  state_->load(loaded_->weights()->tensors);
}

file::Archive Model::archive() const {
  file::Archive archive = loaded_->archive();
  const std::scoped_lock lock(state_->mutex);
  const std::shared_ptr<const Weights> weights = loaded_->weights();
  archive.tensors = state_->copy(*weights);
  archive.tensors.insert(weights->tensors.begin(), weights->tensors.end());
  return archive;
}

}  // namespace vitrify::deploy

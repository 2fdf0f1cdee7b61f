#include "deploy/model.h"

#include <malloc.h>

#include <algorithm>
#include <mutex>
#include <optional>

#include "base/error.h"
#include "base/fork.h"
#include "base/interruption.h"
#include "base/text.h"
#include "cpu/device/device.h"
#include "cpu/device/memory.h"
#include "cpu/device/parallel.h"
#include "deploy/encoding.h"
#include "deploy/overlap.h"
#include "deploy/staging.h"
#include "graph/print.h"

namespace vitrify::deploy {
namespace {

int or_available(int threads) {
  require(threads >= 0, "the number of threads is {}", threads);
  return threads > 0 ? threads : cpu::available_threads();
}

Compiled compile(const file::Archive& archive, int threads) {
  const file::Settings& settings = archive.settings;
  CompileOptions options{.freeze = settings.freeze,
                         .extra_weight_memory = settings.extra_weight_memory,
                         .tuning_threads = settings.max_autotune ? threads : 0,
                         .allow_bfloat16 = settings.allow_bfloat16,
                         .quantize_attention = settings.quantize_attention,
                         .most_threads = threads};
  // The release that saved the file may have had other passes.
  for (const std::string& pass : settings.disabled_passes) {
    if (std::ranges::count(optional_passes(), pass) > 0) options.disabled_passes.push_back(pass);
  }
  return compile(archive.graph, cpu::host_target(), options);
}

void require_memory(const file::View& view, std::string_view kind, const std::string& name) {
  require(view.strides.empty() || view.strides.size() == view.shape.size(),
          "the {} '{}' needs one stride for each axis", kind, name);
  require(view.data != nullptr || file::count_bytes(view.dtype, view.shape) == 0,
          "the {} '{}' has elements but no memory", kind, name);
}

/// One set of weights. A call holds on to it, so a refit need not wait for calls.
struct Weights {
  Arrays tensors;
  runtime::PreparedWeights prepared;
  /// The main executable's inputs, but for those that each call supplies.
  std::vector<const void*> addresses;
};

/// The lock on a model's state, and a guard, so that no forked child sees half of an update.
struct StateUpdate {
  explicit StateUpdate(AbandonableMutex& mutex) : lock(mutex) {}

  std::scoped_lock<AbandonableMutex> lock;
  ForkGuard guard;
};

/// The latest set of weights. An atomic `shared_ptr` has a lock too, which a fork could find held.
class CurrentWeights {
 public:
  std::shared_ptr<const Weights> load() const {
    const std::scoped_lock lock(mutex_);
    return weights_;
  }

  void store(std::shared_ptr<const Weights> next) {
    const std::scoped_lock lock(mutex_);
    weights_.swap(next);
  }

 private:
  mutable BriefMutex mutex_;
  std::shared_ptr<const Weights> weights_;
};

}  // namespace

struct Model::Parts {
  Parts(file::Archive source, int threads)
      : archive(std::move(source)), signature(archive), compiled(compile(archive, threads)) {
    for (size_t position = 0; position < archive.inputs.size(); ++position) {
      const std::string& name = archive.inputs[position];
      if (!archive.tensors.contains(name)) {
        given.push_back(position);
      } else if (!archive.graph.inputs()[position].is_weight) {
        const size_t bytes = archive.tensors.at(name).bytes.size();
        state.emplace(name, std::make_unique<cpu::Block>(bytes));
      }
    }
    install({}, std::exchange(archive.tensors, {}), threads);
  }

  /// Replaces some tensors, and prepares whatever is made from them.
  void install(Weights next, const Arrays& changed, int threads) {
    for (const auto& [name, array] : changed) next.tensors[name] = array;
    next.addresses.clear();
    for (const std::string& name : archive.inputs) {
      const auto stored = next.tensors.find(name);
      next.addresses.push_back(state.contains(name)           ? state.at(name)->data()
                               : stored != next.tensors.end() ? stored->second.bytes.data()
                                                              : nullptr);
    }
    const std::vector<runtime::PreparedWeight>& preparations = compiled.program->preparations();
    cpu::Device device(threads);
    next.prepared.resize(preparations.size());
    const auto is_changed = [&](int source) { return changed.contains(archive.inputs[source]); };
    for (size_t i = 0; i < preparations.size(); ++i) {
      if (std::ranges::any_of(preparations[i].sources, is_changed)) {
        allow_interruption();
        next.prepared[i] = preparations[i].make(device, next.addresses);
      }
      next.addresses.push_back(next.prepared[i]->data());
    }
    // Preparing a large weight can take far more than any call will, and few sources are read
    // again.
    cpu::free_working_memory();
    const auto installed = std::make_shared<const Weights>(std::move(next));
    {
      const StateUpdate update(using_state);
      load_state(changed);
      weights.store(installed);
    }
    for (const auto& [name, array] : installed->tensors) array.bytes.release_pages();
  }

  void load_state(const Arrays& tensors) const {
    for (const auto& [name, block] : state) {
      if (!tensors.contains(name)) continue;
      const file::Bytes& bytes = tensors.at(name).bytes;
      std::copy_n(bytes.data(), bytes.size(), block->data());
    }
  }

  Arrays copy_state(const Weights& current) const {
    Arrays copies;
    for (const auto& [name, block] : state) {
      const file::Array& first = current.tensors.at(name);
      copies.emplace(name, file::Array::copy({first.dtype, first.shape, {}, block->data()}));
    }
    return copies;
  }

  file::Archive archive;  ///< Its tensors are in `weights`.
  Signature signature;
  Compiled compiled;
  std::vector<size_t> given;  ///< The position in the graph of each of a call's inputs.
  std::map<std::string, std::unique_ptr<cpu::Block>> state;
  CurrentWeights weights;
  AbandonableMutex refitting;  ///< Taken before `using_state`.
  AbandonableMutex using_state;
};

file::Archive open(const std::filesystem::path& path) {
  const file::Bytes bytes = file::Bytes::snapshot(path);
  try {
    return file::read_archive(bytes);
  } catch (const Error& error) {
    fail(error.kind(), "cannot load {}: {}", path.string(), error.what());
  }
}

Model::Model(file::Archive archive, int threads)
    : parts_(std::make_unique<Parts>(std::move(archive), or_available(threads))) {
#ifdef __GLIBC__
  malloc_trim(0);  // The allocator would keep what compiling has freed.
#endif
}

Model::~Model() = default;

const Signature& Model::signature() const { return parts_->signature; }

const CompileReport& Model::report() const { return parts_->compiled.report; }

int64_t Model::prepared_bytes() const {
  int64_t bytes = 0;
  for (const auto& each : parts_->compiled.program->preparations()) bytes += each.bytes;
  return bytes;
}

void Model::run(std::span<const file::View> inputs, std::span<const file::View> outputs,
                int threads, std::vector<runtime::StepTime>* times) {
  const Signature& ports = parts_->signature;
  const Integers sizes = ports.bind(inputs);
  require(outputs.size() == ports.outputs().size(), "the program has {} outputs, not {}",
          ports.outputs().size(), outputs.size());
  Staging staging;
  for (size_t i = 0; const Port& port : ports.inputs()) {
    require_memory(inputs[i], "input", port.name);
    staging.add(inputs[i++], port.is_written ? Staging::Use::Update : Staging::Use::Read);
  }
  require_apart(ports, inputs);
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
  const std::vector<void*> staged = staging.enter();

  std::optional<StateUpdate> update;
  if (!parts_->state.empty()) update.emplace(parts_->using_state);
  const std::shared_ptr<const Weights> weights = parts_->weights.load();
  std::vector<const void*> addresses = weights->addresses;
  auto next = staged.begin();
  for (const size_t position : parts_->given) addresses[position] = *next++;
  std::vector<void*> results;
  for (const Output& output : parts_->archive.graph.outputs()) {
    results.push_back(output.overwrites ? nullptr : *next++);
  }
  cpu::Device device(or_available(threads), times);
  parts_->compiled.program->main().run(device, sizes, addresses, results);
  staging.leave();
}

std::map<std::string, Type> Model::refittable() const {
  std::map<std::string, Type> types;
  const std::shared_ptr<const Weights> weights = parts_->weights.load();
  for (const auto& [name, array] : weights->tensors) {
    types[name] = file::type_of(array.dtype, array.shape);
  }
  for (const auto& [graph, uses] : parts_->archive.encoders) {
    for (const auto& [sources, result] : uses) {
      types.erase(result);
      for (size_t i = 0; const std::string& name : sources) {
        types[name] = graph[graph.inputs()[i++].value].type;
      }
    }
  }
  for (const auto& [alias, name] : parts_->archive.aliases) {
    if (types.contains(name)) types[alias] = types[name];
  }
  return types;
}

void Model::refit(const NamedViews& tensors, int threads) {
  threads = or_available(threads);
  const std::map<std::string, Type> types = refittable();
  const auto& aliases = parts_->archive.aliases;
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
    const file::Array array = file::Array::borrow(view);
    const std::string& first = aliases.contains(name) ? aliases.at(name) : name;
    const file::Bytes& kept = given.emplace(first, array).first->second.bytes;
    require(kept.data() == array.bytes.data() || kept.text() == array.bytes.text(),
            "the program ties '{}' to other weights, but their new values differ", name);
  }

  const std::scoped_lock lock(parts_->refitting);
  const std::shared_ptr<const Weights> old = parts_->weights.load();
  Arrays changed = encode(parts_->archive.encoders, given, old->tensors, threads);
  for (const auto& [name, array] : given) {
    if (old->tensors.contains(name)) changed.emplace(name, file::Array::copy(array.view()));
  }
  parts_->install(*old, changed, threads);
}

std::map<std::string, file::Array> Model::state() const {
  const std::scoped_lock lock(parts_->using_state);
  return parts_->copy_state(*parts_->weights.load());
}

void Model::reset_state() {
  const StateUpdate update(parts_->using_state);
  parts_->load_state(parts_->weights.load()->tensors);
}

file::Archive Model::archive() const {
  file::Archive archive = parts_->archive;
  const std::scoped_lock lock(parts_->using_state);
  const std::shared_ptr<const Weights> weights = parts_->weights.load();
  archive.tensors = parts_->copy_state(*weights);
  archive.tensors.insert(weights->tensors.begin(), weights->tensors.end());
  return archive;
}

}  // namespace vitrify::deploy

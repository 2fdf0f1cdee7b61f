#include "deploy/loaded.h"

#include <malloc.h>

#include <algorithm>
#include <mutex>

#include "base/interruption.h"
#include "cpu/device/memory.h"

namespace vitrify::deploy {
namespace {

CompileOptions options_for(const file::Settings& settings, int threads) {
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
  return options;
}

void add(CompileReport& total, const CompileReport& part) {
  using R = CompileReport;
  for (const auto count : {&R::steps, &R::kernels, &R::kernels_emitted, &R::kernels_compiled,
                           &R::alternatives_timed, &R::prepared_weights}) {
    total.*count += part.*count;
  }
  for (const auto time : {&R::seconds, &R::rewriting_seconds, &R::generating_seconds}) {
    total.*time += part.*time;
  }
  total.arena_bytes = std::max(total.arena_bytes, part.arena_bytes);
}

std::shared_ptr<const Code> compile(const file::Entry& entry, const Site& site, int threads) {
  Code code{.segments = cut_into_segments(entry), .slots = entry.inputs.size()};
  for (const Segment& segment : code.segments) {
    const Compiled compiled = site.compile(segment.graph, options_for(entry.settings, threads));
    code.programs.push_back(compiled.program);
    add(code.report, compiled.report);
    for (const int slot : segment.outputs) code.slots = std::max<size_t>(code.slots, slot + 1);
  }
  return std::make_shared<const Code>(std::move(code));
}

}  // namespace

Loaded::Loaded(file::Archive archive, std::shared_ptr<Site> site)
    : site_(std::move(site)),
      archive_(std::move(archive)),
      state_names_(file::state_names(archive_)) {
  while (signatures_.size() < archive_.entries.size())
    signatures_.emplace_back(archive_, signatures_.size());
  weights_ =
      std::make_shared<const Weights>(Weights{std::exchange(archive_.tensors, {}),
                                              {},
                                              {},
                                              std::vector<Weights::Bound>(signatures_.size())});
}

std::shared_ptr<const Weights> Loaded::weights() const {
  const std::scoped_lock lock(reading_);
  return weights_;
}

void Loaded::store(std::shared_ptr<const Weights> next) {
  const std::scoped_lock lock(reading_);
  weights_.swap(next);
}

std::shared_ptr<const Weights> Loaded::weights_with(size_t entry, int threads) {
  if (auto current = weights(); current->entries.at(entry).code) return current;
  const std::scoped_lock lock(changing_);
  Weights next = *weights();
  if (next.entries[entry].code) return weights();
  next.entries[entry].code = compile(archive_.entries[entry], *site_, threads);
  store(bind(std::move(next), threads));
#ifdef __GLIBC__
  malloc_trim(0);  // The allocator would keep what compiling has freed.
#endif
  return weights();
}

void Loaded::replace(const std::function<Arrays(const Arrays& old)>& change, const Publish& publish,
                     int threads) {
  const std::scoped_lock lock(changing_);
  Weights next = *weights();
  const Arrays changed = change(next.tensors);
  for (const auto& [name, array] : changed) next.tensors[name] = array;
  const auto is_changed = [&](const std::string& name) { return changed.contains(name); };
  std::erase_if(next.prepared, [&](const auto& each) {
    return std::ranges::any_of(each.first.second, is_changed);
  });
  std::erase_if(next.resident, [&](const auto& each) { return is_changed(each.first); });
  const std::shared_ptr<const Weights> bound = bind(std::move(next), threads);
  publish(changed, [&] { store(bound); });
}

const void* Loaded::make_reachable(const file::Array& tensor, runtime::Device& device,
                                   std::shared_ptr<const runtime::Memory>& copy) const {
  if (!site_->ordinal()) return tensor.bytes.data();
  if (!copy) {
    copy = device.allocate(tensor.bytes.size());
    device.copy(copy->data(), tensor.bytes.data(), tensor.bytes.size());
  }
  return copy->data();
}

std::shared_ptr<const Weights> Loaded::bind(Weights next, int threads) const {
  const std::unique_ptr<runtime::Device> device = site_->open_for_upkeep(threads);
  bool has_prepared = false;
  for (size_t entry = 0; entry < next.entries.size(); ++entry) {
    Weights::Bound& bound = next.entries[entry];
    if (!bound.code) continue;
    const std::vector<std::string>& names = archive_.entries[entry].inputs;
    bound.slots.assign(bound.code->slots, nullptr);
    for (size_t slot = 0; slot < names.size(); ++slot) {
      const auto stored = next.tensors.find(names[slot]);
      const auto reads = [&](const auto& program) {
        return program->main().uses_input(static_cast<int>(slot));
      };
      // What is only prepared never stays on a GPU.
      if (stored == next.tensors.end() ||
          (site_->ordinal() && (state_names_.contains(names[slot]) ||
                                std::ranges::none_of(bound.code->programs, reads))))
        continue;
      bound.slots[slot] = make_reachable(stored->second, *device, next.resident[names[slot]]);
    }
    bound.prepared.clear();
    for (const auto& program : bound.code->programs) {
      std::vector<const void*>& addresses = bound.prepared.emplace_back();
      for (const runtime::PreparedWeight& each : program->preparations()) {
        // A segment's first inputs are the entry's.
        std::vector<std::string> sources;
        for (const int source : each.sources) sources.push_back(names.at(source));
        auto& memory = next.prepared[{each.transform, sources}];
        if (!memory) {
          allow_interruption();
          std::vector<const void*> slots = bound.slots;
          std::vector<std::shared_ptr<const runtime::Memory>> visitors;
          for (const int source : each.sources) {
            if (slots[source] != nullptr) continue;
            slots[source] =
                make_reachable(next.tensors.at(names[source]), *device, visitors.emplace_back());
          }
          memory = each.make(*device, slots);
          has_prepared = true;
        }
        addresses.push_back(memory->data());
      }
    }
  }
  device->wait();
  if (has_prepared || site_->ordinal()) {
    // Preparing a large weight can take far more than any call will, and few sources are read
    // again.
    cpu::free_working_memory();
    for (const auto& [name, array] : next.tensors) array.bytes.release_pages();
  }
  return std::make_shared<const Weights>(std::move(next));
}

}  // namespace vitrify::deploy

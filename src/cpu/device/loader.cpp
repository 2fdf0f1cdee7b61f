#include "cpu/device/loader.h"

#include <map>
#include <mutex>

#include "base/disk_cache.h"
#include "base/error.h"
#include "base/fork.h"
#include "codegen/backend.h"

namespace vitrify::cpu {
namespace {

/// The code that this process holds, by key. It keeps none of it alive.
class Registry {
 public:
  std::shared_ptr<const Code> find(const Digest& key) {
    const std::scoped_lock lock(mutex_);
    const auto entry = entries_.find(key);
    return entry == entries_.end() ? nullptr : entry->second.lock();
  }

  /// Gives the code to use: this, or the copy of a thread that came first.
  std::shared_ptr<const Code> insert(const Digest& key, const std::shared_ptr<const Code>& code) {
    std::shared_ptr<const Code> tracked(code.get(),
                                        [this, key, code](const Code*) { forget(key); });
    const std::scoped_lock lock(mutex_);
    std::weak_ptr<const Code>& entry = entries_[key];
    if (std::shared_ptr<const Code> earlier = entry.lock()) return earlier;
    entry = tracked;
    return tracked;
  }

 private:
  void forget(const Digest& key) {
    const std::scoped_lock lock(mutex_);
    const auto entry = entries_.find(key);
    if (entry != entries_.end() && entry->second.expired()) entries_.erase(entry);
  }

  BriefMutex mutex_;
  std::map<Digest, std::weak_ptr<const Code>> entries_;
};

/// Never destroyed, since code may be dropped after static objects are.
Registry& registry = *new Registry;

}  // namespace

Loaded load(codegen::Module module) {
  if (!module.machine().is_host) {
    fail(ErrorKind::Unsupported, "this processor cannot run {} code", module.machine().name);
  }
  const ForkGuard guard;  // LLVM has locks of its own.
  const Digest key = fingerprint(module);
  if (std::optional<Loaded> known = find_code(key)) return *known;
  const std::string object = compile(std::move(module));
  const std::shared_ptr<const Code> code = link_object(object);
  disk_cache::insert(key, object);
  return {registry.insert(key, code), Origin::Compiled, key};
}

std::optional<Loaded> find_code(const Digest& key) {
  if (std::shared_ptr<const Code> code = registry.find(key)) return {{code, Origin::Process, key}};
  const std::optional<std::string> object = disk_cache::find(key);
  if (!object) return std::nullopt;
  const ForkGuard guard;  // LLVM has locks of its own.
  return {{registry.insert(key, link_object(*object)), Origin::Disk, key}};
}

}  // namespace vitrify::cpu

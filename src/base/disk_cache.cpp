// An entry is the file `kernels/<shard>/<key>.entry`, which holds a checksum and then the object.
// It is written as `<key>.<number>.draft`. Each shard has an equal share of the capacity, and is
// trimmed when something is added to it. So a hit reads one file, an insertion lists one small
// folder, and there is no index or lock for a killed process to leave broken.

#include "base/disk_cache.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "base/checked.h"
#include "base/error.h"
#include "base/private_folder.h"

namespace vitrify::disk_cache {
namespace {

namespace fs = std::filesystem;
using File = PrivateFolder::File;
using enum PrivateFolder::IfMissing;

/// Tens of thousands of kernels, or some hundreds of models.
constexpr int default_megabytes = 256;
/// With this many, listing a full one takes a small part of the time to compile a kernel.
constexpr int shards = 64;
/// What a file takes at least, on most systems.
constexpr int64_t block_bytes = 4096;
/// No kernel comes near this, so a larger file is not worth reading.
constexpr int64_t largest_entry_bytes = 64 << 20;
/// Writing takes a moment, so the writer of an older draft is dead. If not, it only loses its
/// entry.
constexpr std::chrono::minutes draft_lifetime{10};

constexpr size_t digest_digits = 32;
constexpr std::string_view entry_suffix = ".entry";
constexpr std::string_view draft_suffix = ".draft";

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::optional<fs::path> path_of_folder() {
  if (const fs::path root = variable("VITRIFY_CACHE_DIR"); !root.empty()) return root / "kernels";
  if (const fs::path root = variable("XDG_CACHE_HOME"); root.is_absolute()) {
    return root / "vitrify/kernels";
  }
  // A service's account may name a home that is meant not to exist.
  std::error_code ignored;
  if (const fs::path root = variable("HOME"); fs::is_directory(root, ignored)) {
    return root / ".cache/vitrify/kernels";
  }
  return std::nullopt;
}

std::optional<PrivateFolder> open_shard(uint64_t hash, PrivateFolder::IfMissing missing) {
  const std::optional<fs::path> path = path_of_folder();
  const auto folder = path ? PrivateFolder::open(*path, missing) : std::nullopt;
  return folder ? folder->inner(fmt::format("{:02}", hash % shards), missing) : std::nullopt;
}

std::string entry_name(const Digest& key) { return key.to_string().append(entry_suffix); }

/// What an entry starts with. It covers the key, so a file under the wrong name is damaged too.
std::string checksum(const Digest& key, std::string_view object) {
  return digest(key.to_string().append(object)).to_string();
}

bool is_draft(const File& file) { return file.name.ends_with(draft_suffix); }

int64_t on_disk(int64_t bytes) { return checked::round_up(bytes, block_bytes); }

/// The entries and drafts, leaving out whatever else somebody has put there.
std::vector<File> own_files(const PrivateFolder& shard) {
  std::vector<File> files = shard.list();
  std::erase_if(files, [](const File& file) {
    const std::string_view name = file.name;
    return name.find_first_not_of("0123456789abcdef") != digest_digits ||
           (name.substr(digest_digits) != entry_suffix && !is_draft(file));
  });
  return files;
}

/// Keeps the files that were last used, as far as they fit in `room`.
void trim(const PrivateFolder& shard, int64_t room) {
  std::vector<File> files = own_files(shard);
  std::ranges::sort(files, {}, &File::age);
  for (const File& file : files) {
    const bool is_abandoned = is_draft(file) && file.age > draft_lifetime;
    if (!is_abandoned) room -= on_disk(file.bytes);
    if (is_abandoned || room < 0) shard.remove(file.name);
  }
}

template <typename Visit>
void for_each_file(const Visit& visit) {
  for (int number = 0; number < shards; ++number) {
    if (const std::optional<PrivateFolder> shard = open_shard(number, Fail)) {
      for (const File& file : own_files(*shard)) visit(*shard, file);
    }
  }
}

}  // namespace

std::optional<std::pair<std::string, bool>> location() {
  const std::optional<fs::path> path = path_of_folder();
  if (!path) return std::nullopt;
  return std::pair(path->string(), PrivateFolder::open(*path, Make).has_value());
}

int64_t capacity() {
  int megabytes = default_megabytes;
  if (const std::string_view text = variable("VITRIFY_CACHE_MB"); !text.empty()) {
    const auto [end, error] = std::from_chars(text.begin(), text.end(), megabytes);
    require(error == std::errc() && end == text.end() && megabytes >= 0,
            "VITRIFY_CACHE_MB must be a whole number of megabytes, not '{}'", text);
  }
  return megabytes * int64_t{1'000'000};
}

std::optional<std::string> find(const Digest& key) {
  if (capacity() == 0) return std::nullopt;
  const std::optional<PrivateFolder> shard = open_shard(key.low, Fail);
  const auto entry = shard ? shard->read(entry_name(key), largest_entry_bytes) : std::nullopt;
  if (!entry || entry->size() < digest_digits) return std::nullopt;
  std::string object = entry->substr(digest_digits);
  if (!entry->starts_with(checksum(key, object))) return std::nullopt;
  return object;
}

void insert(const Digest& key, std::string_view object) {
  const std::string entry = checksum(key, object).append(object);
  const int64_t share = capacity() / shards;
  if (on_disk(std::ssize(entry)) > share) return;
  const std::optional<PrivateFolder> shard = open_shard(key.low, Make);
  if (!shard) return;
  // Writers whose drafts get the same name hold the same entry, so one may give up.
  const auto moment = std::chrono::system_clock::now().time_since_epoch().count();
  shard->publish(fmt::format("{}.{}{}", key.to_string(), moment, draft_suffix), entry_name(key),
                 entry);
  // Afterwards, so that the last of several writers sees what all have added.
  trim(*shard, share);
}

Usage usage() {
  Usage total;
  for_each_file([&](const PrivateFolder& /*shard*/, const File& file) {
    total.entries += is_draft(file) ? 0 : 1;
    total.bytes += on_disk(file.bytes);
  });
  return total;
}

void clear() {
  for_each_file([](const PrivateFolder& shard, const File& file) { shard.remove(file.name); });
}

}  // namespace vitrify::disk_cache

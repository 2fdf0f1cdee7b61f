#include "jit/disk_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace vitrify::jit::disk_cache {
namespace {

namespace fs = std::filesystem;

/// No kernel comes near this, so a larger file is not worth reading.
constexpr uintmax_t largest_entry_bytes = 64 << 20;

std::optional<fs::path> path_from(const char* variable) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<fs::path> folder() {
  if (const auto root = path_from("VITRIFY_CACHE_DIR")) return *root / "kernels";
  if (const auto root = path_from("XDG_CACHE_HOME")) return *root / "vitrify/kernels";
  if (const auto root = path_from("HOME")) return *root / ".cache/vitrify/kernels";
  return std::nullopt;
}

bool is_private(const fs::path& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

/// Makes each missing folder of `path`, for this user alone.
void make_folders(const fs::path& path) {
  fs::path prefix;
  for (const fs::path& part : path) {
    prefix /= part;
    mkdir(prefix.c_str(), S_IRWXU);
  }
}

/// What an entry starts with. It covers the key, so a file under the wrong name is damaged too.
std::string checksum(const Digest& key, std::string_view object) {
  return digest(key.to_string().append(object)).to_string();
}

}  // namespace

std::optional<std::pair<std::string, bool>> location() {
  const std::optional<fs::path> home = folder();
  if (!home) return std::nullopt;
  make_folders(*home);
  return std::pair(home->string(), is_private(*home));
}

std::optional<std::string> find(const Digest& key) {
  const std::optional<fs::path> home = folder();
  if (!home || !is_private(*home)) return std::nullopt;
  const fs::path path = *home / key.to_string();
  const size_t header = checksum(key, "").size();
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  if (error || size < header || size > largest_entry_bytes) return std::nullopt;

  std::string entry(size, '\0');
  std::ifstream(path, std::ios::binary).read(entry.data(), std::ssize(entry));
  std::string object = entry.substr(header);
  if (!entry.starts_with(checksum(key, object))) return std::nullopt;
  return object;
}

void insert(const Digest& key, std::string_view object) {
  const std::optional<fs::path> home = folder();
  if (!home) return;
  if (!is_private(*home)) make_folders(*home);
  if (!is_private(*home)) return;

  const fs::path path = *home / key.to_string();
  std::string draft = path.string() + ".XXXXXX";
  const int file = mkstemp(draft.data());
  if (file < 0) return;
  const std::string entry = checksum(key, object).append(object);
  const bool written = write(file, entry.data(), entry.size()) == std::ssize(entry);
  if (close(file) != 0 || !written || rename(draft.c_str(), path.c_str()) != 0) {
    unlink(draft.c_str());
  }
}

}  // namespace vitrify::jit::disk_cache

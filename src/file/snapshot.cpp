// A copy is in use for as long as it has a shared `flock`. A mapping keeps that lock, across forks
// too, with no descriptor open. Removing a copy too early is harmless: it only ends the sharing.

#include "file/snapshot.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>

#include <cerrno>
#include <cstdlib>
#include <random>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/hash.h"

namespace vitrify::file {
namespace {

constexpr int for_reading = O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
constexpr std::string_view suffix = ".snapshot";

/// Times are coarse, so a name also covers this much of the start, where a program has checksums.
constexpr size_t hashed_bytes = 1 << 16;

/// `/tmp` is often in memory, from which unused pages could not leave.
std::string path_of_folder() {
  const char* chosen = std::getenv("TMPDIR");
  const bool is_chosen = chosen != nullptr && *chosen == '/';
  return fmt::format("{}/vitrify-{}", is_chosen ? chosen : "/var/tmp", geteuid());
}

/// Not open unless it is this user's alone.
Descriptor open_folder(const std::string& path) {
  Descriptor folder(open(path.c_str(), for_reading | O_DIRECTORY));
  struct stat status{};
  if (fstat(*folder, &status) != 0 || status.st_uid != geteuid() ||
      (status.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    return Descriptor(-1);
  }
  return folder;
}

void remove_unused(const std::string& path) {
  const Descriptor folder = open_folder(path);
  DIR* listing = *folder < 0 ? nullptr : opendir(path.c_str());
  if (listing == nullptr) return;
  while (const dirent* entry = readdir(listing)) {
    if (!std::string_view(entry->d_name).ends_with(suffix)) continue;
    const Descriptor copy(openat(*folder, entry->d_name, for_reading));
    if (flock(*copy, LOCK_EX | LOCK_NB) == 0) unlinkat(*folder, entry->d_name, 0);
  }
  closedir(listing);
}

std::string name_for(const Descriptor& file) {
  struct stat status{};
  fstat(*file, &status);
  std::string key(hashed_bytes, '\0');
  key.resize(std::max<ssize_t>(pread(*file, key.data(), key.size(), 0), 0));
  key += fmt::format(" {} {} {} {}.{}", status.st_dev, status.st_ino, status.st_size,
                     status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
  return digest(key).to_string().append(suffix);
}

/// Not open unless it is whole.
Descriptor open_copy(const Descriptor& folder, const std::string& name, off_t size) {
  Descriptor copy(openat(*folder, name.c_str(), for_reading));
  struct stat status{};
  // One that nobody holds may date from before a crash, and never have reached the disk.
  if (fstat(*copy, &status) != 0 || status.st_size != size ||
      flock(*copy, LOCK_EX | LOCK_NB) == 0) {
    return Descriptor(-1);
  }
  flock(*copy, LOCK_SH | LOCK_NB);
  return copy;
}

/// The first way shares the blocks where the file system can, but stays within one.
bool copy_bytes(const Descriptor& from, const Descriptor& to, off_t size) {
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < static_cast<rlim_t>(size)) {
    return false;
  }
  for (off_t done = 0; done < size;) {
    ssize_t count = copy_file_range(*from, &done, *to, nullptr, size - done, 0);
    if (count <= 0) count = sendfile(*to, *from, &done, size - done);
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
  }
  return true;
}

Descriptor find_or_make(const Descriptor& folder, const Descriptor& file, off_t size) {
  const std::string name = name_for(file);
  if (Descriptor found = open_copy(folder, name, size); *found >= 0) return found;
  const std::string draft = fmt::format("{:08x}{}", std::random_device()(), suffix);
  Descriptor copy(openat(*folder, draft.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR));
  if (*copy < 0) return copy;
  flock(*copy, LOCK_SH | LOCK_NB);
  const bool is_whole = copy_bytes(file, copy, size) && name_for(file) == name;
  const bool is_first = is_whole && linkat(*folder, draft.c_str(), *folder, name.c_str(), 0) == 0;
  unlinkat(*folder, draft.c_str(), 0);
  if (!is_whole) return Descriptor(-1);
  if (is_first) return copy;
  Descriptor rival = open_copy(folder, name, size);
  return std::move(*rival >= 0 ? rival : copy);
}

}  // namespace

std::shared_ptr<const void> map_snapshot(const Descriptor& file, const struct stat& status) {
  const std::string path = path_of_folder();
  mkdir(path.c_str(), S_IRWXU);
  remove_unused(path);
  const Descriptor folder = open_folder(path);
  if (*folder < 0) return nullptr;
  const auto size = static_cast<size_t>(status.st_size);
  void* address =
      mmap(nullptr, size, PROT_READ, MAP_PRIVATE, *find_or_make(folder, file, status.st_size), 0);
  if (address == MAP_FAILED) {
    remove_unused(path);
    return nullptr;
  }
  return std::shared_ptr<void>(address, [size, path](void* start) {
    munmap(start, size);
    remove_unused(path);
  });
}

}  // namespace vitrify::file

#include "base/private_folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <memory>
#include <utility>

namespace vitrify {
namespace {

namespace chrono = std::chrono;

/// Without `O_NONBLOCK`, a pipe in a file's place would wait for a writer.
constexpr int for_reading = O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;

/// A read renews a file's time only when it is older than this, so most reads write nothing.
constexpr chrono::hours age_worth_renewing{1};

bool is_private(const struct stat& status) {
  return status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

chrono::system_clock::duration age_of(const struct stat& status) {
  return chrono::system_clock::now().time_since_epoch() - chrono::seconds(status.st_mtim.tv_sec) -
         chrono::nanoseconds(status.st_mtim.tv_nsec);
}

}  // namespace

std::optional<PrivateFolder> PrivateFolder::open_within(int parent, const char* name,
                                                        IfMissing missing) {
  if (missing == IfMissing::Make) mkdirat(parent, name, S_IRWXU);
  Descriptor folder(openat(parent, name, for_reading | O_DIRECTORY));
  struct stat status{};
  if (*folder < 0 || fstat(*folder, &status) != 0) return std::nullopt;
  // Kubernetes opens all of a volume to a group. What lies within is judged by its own rights.
  if (missing == IfMissing::Make && status.st_uid == geteuid() &&
      (status.st_mode & (S_IWGRP | S_IWOTH)) == S_IWGRP &&
      fchmod(*folder, status.st_mode & ALLPERMS & ~S_IWGRP) == 0) {
    status.st_mode &= ~S_IWGRP;
  }
  if (!is_private(status)) return std::nullopt;
  return PrivateFolder(std::move(folder));
}

std::optional<PrivateFolder> PrivateFolder::open(const std::filesystem::path& path,
                                                 IfMissing missing) {
  if (auto folder = open_within(AT_FDCWD, path.c_str(), IfMissing::Fail)) return folder;
  if (missing == IfMissing::Fail) return std::nullopt;
  std::filesystem::path prefix;
  for (const std::filesystem::path& part : path.parent_path()) {
    mkdir((prefix /= part).c_str(), S_IRWXU);
  }
  return open_within(AT_FDCWD, path.c_str(), missing);
}

std::optional<PrivateFolder> PrivateFolder::inner(const std::string& name,
                                                  IfMissing missing) const {
  return open_within(*folder_, name.c_str(), missing);
}

std::vector<PrivateFolder::File> PrivateFolder::list() const {
  const int copy = openat(*folder_, ".", for_reading | O_DIRECTORY);
  if (copy < 0) return {};
  const auto finish = [](DIR* opened) { closedir(opened); };
  const std::unique_ptr<DIR, decltype(finish)> listing(fdopendir(copy));
  if (listing == nullptr) {
    close(copy);
    return {};
  }
  std::vector<File> files;
  while (const dirent* entry = readdir(listing.get())) {
    struct stat status{};
    if (fstatat(*folder_, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0) continue;
    if (S_ISREG(status.st_mode)) files.push_back({entry->d_name, status.st_size, age_of(status)});
  }
  return files;
}

std::optional<std::string> PrivateFolder::read(const std::string& name, int64_t most) const {
  const Descriptor file(openat(*folder_, name.c_str(), for_reading));
  struct stat status{};
  if (*file < 0 || fstat(*file, &status) != 0) return std::nullopt;
  if (!S_ISREG(status.st_mode) || !is_private(status) || status.st_size > most) return std::nullopt;
  std::string bytes(status.st_size, '\0');
  if (::read(*file, bytes.data(), bytes.size()) != status.st_size) return std::nullopt;
  if (age_of(status) > age_worth_renewing) futimens(*file, nullptr);
  return bytes;
}

void PrivateFolder::publish(const std::string& draft, const std::string& name,
                            std::string_view bytes) const {
  const int file =
      openat(*folder_, draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (file < 0) return;
  const bool is_written = write(file, bytes.data(), bytes.size()) == std::ssize(bytes);
  if (close(file) != 0 || !is_written ||
      renameat(*folder_, draft.c_str(), *folder_, name.c_str()) != 0) {
    remove(draft);
  }
}

void PrivateFolder::remove(const std::string& name) const { unlinkat(*folder_, name.c_str(), 0); }

}  // namespace vitrify

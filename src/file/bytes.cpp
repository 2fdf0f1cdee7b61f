#include "file/bytes.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <random>
#include <system_error>

#include "base/descriptor.h"
#include "base/error.h"
#include "file/snapshot.h"

namespace vitrify::file {
namespace {

namespace fs = std::filesystem;

/// A cache line, which suits any element.
constexpr std::align_val_t alignment{64};

/// A smaller file is not worth sharing between processes.
constexpr off_t least_shared_bytes = 1 << 20;

[[noreturn]] void fail_to(std::string_view verb, const fs::path& path, int number = errno) {
  const std::string cause = std::generic_category().message(number);
  throw Error(ErrorKind::System, fmt::format("cannot {} {}: {}", verb, path.string(), cause),
              number);
}

Bytes read_stream(const Descriptor& stream, const fs::path& path) {
  std::string text;
  std::array<char, 1 << 14> chunk{};
  while (const ssize_t count = read(*stream, chunk.data(), chunk.size())) {
    if (count < 0 && errno != EINTR) fail_to("read", path);
    if (count > 0) text.append(chunk.data(), count);
  }
  return Bytes::copy(text);
}

Bytes read_whole(const Descriptor& file, size_t size, const fs::path& path) {
  size_t done = 0;
  const Bytes bytes = Bytes::fill(size, [&](std::byte* data) {
    while (const ssize_t count = read(*file, data + done, size - done)) {
      if (count < 0 && errno != EINTR) fail_to("read", path);
      if (count > 0) done += count;
    }
  });
  return bytes.slice(0, done);
}

void write_all(const Descriptor& file, std::span<const Bytes> pieces, const fs::path& path) {
  if (*file < 0) fail_to("write", path);
  for (const Bytes& piece : pieces) {
    for (std::string_view rest = piece.text(); !rest.empty();) {
      const ssize_t count = write(*file, rest.data(), rest.size());
      if (count < 0 && errno != EINTR) fail_to("write", path);
      if (count > 0) rest.remove_prefix(count);
    }
  }
}

}  // namespace

Bytes Bytes::fill(size_t size, const std::function<void(std::byte*)>& write) {
  const std::shared_ptr<std::byte> memory(
      static_cast<std::byte*>(operator new(size, alignment)),
      [](std::byte* data) { operator delete(data, alignment); });
  write(memory.get());
  return {memory, {memory.get(), size}};
}

Bytes Bytes::copy(std::string_view source) {
  return fill(source.size(),
              [&](std::byte* data) { source.copy(reinterpret_cast<char*>(data), source.size()); });
}

Bytes Bytes::map(const fs::path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status{};
  if (*file < 0 || fstat(*file, &status) != 0) fail_to("read", path);
  if (!S_ISREG(status.st_mode) || status.st_size == 0) return read_stream(file, path);

  const auto size = static_cast<size_t>(status.st_size);
  void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, *file, 0);
  if (address == MAP_FAILED && errno == ENOMEM) throw std::bad_alloc();
  if (address == MAP_FAILED) fail_to("map", path);
  Bytes bytes(std::shared_ptr<void>(address, [size](void* start) { munmap(start, size); }),
              {static_cast<const std::byte*>(address), size});
  bytes.is_mapped_ = true;
  return bytes;
}

Bytes Bytes::snapshot(const fs::path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status{};
  if (*file < 0 || fstat(*file, &status) != 0) fail_to("read", path);
  if (!S_ISREG(status.st_mode) || status.st_size == 0) return read_stream(file, path);

  const auto size = static_cast<size_t>(status.st_size);
  const auto copy = status.st_size < least_shared_bytes ? nullptr : map_snapshot(file, status);
  if (!copy) return read_whole(file, size, path);
  Bytes bytes(copy, {static_cast<const std::byte*>(copy.get()), size});
  bytes.is_mapped_ = true;
  return bytes;
}

Bytes Bytes::slice(size_t start, size_t length) const {
  expect(start <= size() && length <= size() - start, "a slice lies within its bytes");
  Bytes part = *this;
  part.span_ = span_.subspan(start, length);
  return part;
}

void Bytes::release_pages() const {
  if (!is_mapped_) return;
  // A neighbour's share of the first and last pages comes back as any other would.
  const size_t lead = reinterpret_cast<uintptr_t>(data()) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<std::byte*>(data()) - lead, size() + lead, MADV_DONTNEED);
}

void write_atomically(const fs::path& path, std::span<const Bytes> pieces) {
  struct stat old{};
  const bool exists = stat(path.c_str(), &old) == 0;
  // A pipe or a device must be written to, not replaced.
  if (exists && !S_ISREG(old.st_mode)) {
    write_all(Descriptor(open(path.c_str(), O_WRONLY | O_CLOEXEC)), pieces, path);
    return;
  }
  std::error_code error;
  const fs::path target = exists ? fs::canonical(path, error) : fs::absolute(path, error);
  if (error) fail_to("write", path, error.value());
  const fs::path folder = target.parent_path();
  const fs::path temporary = folder / fmt::format(".vitrify-{:08x}.tmp", std::random_device()());
  const Descriptor file(open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  try {
    if (exists && *file >= 0) fchmod(*file, old.st_mode & 0777);
    write_all(file, pieces, path);
    if (fsync(*file) != 0 || rename(temporary.c_str(), target.c_str()) != 0) {
      fail_to("write", path);
    }
  } catch (...) {
    if (*file >= 0) unlink(temporary.c_str());
    throw;
  }
  fsync(*Descriptor(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)));
}

}  // namespace vitrify::file

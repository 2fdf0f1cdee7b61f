#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

namespace vitrify::file {

/// Read-only bytes that keep their memory alive. Copies share it.
class Bytes {
 public:
  Bytes() = default;
  Bytes(std::shared_ptr<const void> owner, std::span<const std::byte> span)
      : owner_(std::move(owner)), span_(span) {}

  /// New memory, aligned for any element, that `write` fills.
  static Bytes fill(size_t size, const std::function<void(std::byte*)>& write);
  static Bytes copy(std::string_view source);
  /// A whole file, mapped. Throws a `System` error.
  static Bytes map(const std::filesystem::path& path);
  /// A whole file as it is now, whatever is written to it later. Throws a `System` error.
  static Bytes snapshot(const std::filesystem::path& path);

  const std::byte* data() const { return span_.data(); }
  size_t size() const { return span_.size(); }
  std::string_view text() const { return {reinterpret_cast<const char*>(data()), size()}; }
  /// The range must lie within.
  Bytes slice(size_t start, size_t length) const;

  /// If these are a file's pages, lets them leave memory. Reading them brings them back.
  void release_pages() const;

 private:
  std::shared_ptr<const void> owner_;
  std::span<const std::byte> span_;
  bool is_mapped_ = false;
};

/// Writes the pieces one after another. Whatever happens, `path` then holds either all of them or
/// what it held before. Throws a `System` error.
void write_atomically(const std::filesystem::path& path, std::span<const Bytes> pieces);

}  // namespace vitrify::file

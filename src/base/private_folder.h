#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/descriptor.h"

namespace vitrify {

/// An open folder that belongs to this user, and to which no other can write. It follows no link,
/// and checks what it has opened rather than a path, so nothing can be swapped in between.
/// Whatever the system refuses is silently not done.
class PrivateFolder {
 public:
  enum class IfMissing : uint8_t { Fail, Make };

  struct File {
    std::string name;
    int64_t bytes;
    std::chrono::system_clock::duration age;  ///< Since it was written, or roughly since last read.
  };

  static std::optional<PrivateFolder> open(const std::filesystem::path& path, IfMissing missing);
  std::optional<PrivateFolder> inner(const std::string& name, IfMissing missing) const;

  /// Its regular files.
  std::vector<File> list() const;
  /// The contents of a regular file that is as private as the folder, and no longer than `most`.
  std::optional<std::string> read(const std::string& name, int64_t most) const;
  /// Writes the new file `draft`, and if that succeeds gives it `name` in one step.
  void publish(const std::string& draft, const std::string& name, std::string_view bytes) const;
  void remove(const std::string& name) const;

 private:
  explicit PrivateFolder(Descriptor folder) : folder_(std::move(folder)) {}
  static std::optional<PrivateFolder> open_within(int parent, const char* name, IfMissing missing);

  Descriptor folder_;
};

}  // namespace vitrify

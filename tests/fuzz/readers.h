#pragma once

#include <optional>

#include "../cpp/guard_pages.h"
#include "base/error.h"
#include "file/bytes.h"
#include "subjects.h"

/// The readers of files, given any bytes at all.
namespace vitrify::fuzz {

Outcome attempt_npy(std::string_view input);
Outcome attempt_safetensors(std::string_view input);
/// Reads the file as it is, and again with checksums that match.
Outcome attempt_archive(std::string_view input);

file::Bytes guarded_copy(std::string_view bytes, GuardPage guard);
std::string joined(const std::vector<file::Bytes>& pieces);

/// What `read` gives, or nothing if it refuses the file. No other error is allowed.
template <typename Read>
auto unless_refused(const Read& read) -> std::optional<decltype(read())> {
  try {
    return read();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::BadFile) throw;
    return std::nullopt;
  }
}

}  // namespace vitrify::fuzz

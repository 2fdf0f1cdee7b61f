#pragma once

#include "file/safetensors.h"

/// What makes a safetensors file Vitrify's: its mark, its version, and checksums over every byte.
namespace vitrify::file {

constexpr int format_version = 2;
constexpr const char* version_key = "format_version";

/// The pieces of the file, which is in the newest format unless its metadata name another.
std::vector<Bytes> write_checksummed(Safetensors contents);

/// Throws `BadFile` for a file that is foreign, newer or damaged.
Safetensors read_checked(const Bytes& bytes);

}  // namespace vitrify::file

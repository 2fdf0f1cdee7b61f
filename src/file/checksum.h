#pragma once

#include "file/safetensors.h"

/// What makes a safetensors file Vitrify's: its mark, its version, and checksums over every byte.
namespace vitrify::file {

constexpr int format_version = 1;

/// The pieces of the file.
std::vector<Bytes> write_checksummed(Safetensors contents);

/// Throws `BadFile` for a file that is foreign, newer or damaged.
Safetensors read_checked(const Bytes& bytes);

}  // namespace vitrify::file

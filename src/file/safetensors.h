#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "file/array.h"

namespace vitrify::file {

using Metadata = std::map<std::string, std::string>;

struct Safetensors {
  Metadata metadata;
  std::map<std::string, Array> arrays;
};

/// Sees the header, with its length, before any tensor's entry is read.
using HeaderCheck = std::function<void(const Bytes& header, const Metadata& metadata)>;

/// The arrays share `bytes`, unless they are misaligned there. Throws `BadFile`.
Safetensors read_safetensors(const Bytes& bytes, const HeaderCheck& check = {});

/// The pieces of the file, of which the first is the header with its length.
std::vector<Bytes> write_safetensors(const Safetensors& contents);

}  // namespace vitrify::file

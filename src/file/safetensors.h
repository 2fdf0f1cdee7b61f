#pragma once

#include <map>
#include <string>
#include <vector>

#include "file/array.h"

namespace vitrify::file {

struct Safetensors {
  std::map<std::string, std::string> metadata;
  std::map<std::string, Array> arrays;
};

/// The arrays share `bytes`, unless they are misaligned there. Throws `BadFile`.
Safetensors read_safetensors(const Bytes& bytes);

/// The pieces of the file, of which the first is the header with its length.
std::vector<Bytes> write_safetensors(const Safetensors& contents);

}  // namespace vitrify::file

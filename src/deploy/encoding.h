#pragma once

#include <map>
#include <string>

#include "file/archive.h"

/// A quantized graph encodes its weights itself. A file holds the codes instead.
namespace vitrify::deploy {

using Arrays = std::map<std::string, file::Array>;

/// Moves the encoding of weights out of the archive's one graph and into its encoders, whose
/// results become inputs. Codes of fewer than 8 bits are packed. No tensor is read or made.
void split_off_encoders(file::Archive& archive);

/// Runs each use of an encoder that reads one of `changed`, and gives the results. Its other
/// sources come from `stored`.
Arrays encode(const std::vector<file::Encoder>& encoders, const Arrays& changed,
              const Arrays& stored, int threads);

}  // namespace vitrify::deploy

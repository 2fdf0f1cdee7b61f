#pragma once

#include <string>
#include <vector>

/// Valid inputs, from which fuzzing starts.
namespace vitrify::fuzz {

std::vector<std::string> npy_seeds();
std::vector<std::string> safetensors_seeds();
std::vector<std::string> archive_seeds();
/// Between them, they hold every operation that a file may.
std::vector<std::string> program_seeds();

}  // namespace vitrify::fuzz

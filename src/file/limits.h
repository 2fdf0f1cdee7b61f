#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

/// What a file may hold, as docs/file-format.md lists it. Each limit is far above any real model's
/// need, and bounds the memory, the stack or the arithmetic of reading. None may ever be lowered.
namespace vitrify::file::limits {

constexpr size_t header_bytes = 100'000'000;  ///< As in safetensors itself.
constexpr int json_depth = 128;
constexpr size_t rank = 32;
constexpr size_t entries = 1024;
constexpr size_t symbols = 64;
constexpr size_t values = 250'000;  ///< Inputs and nodes, over all graphs.
constexpr int region_depth = 16;
/// Views, casts and spreads, each of the one before. Passes look through these by recursion.
constexpr int run = 1024;
constexpr size_t atoms = 256;  ///< In one extent, or in the product of a shape, multiplied out.
/// A size, a count of elements, or a part of an extent.
constexpr int64_t size = int64_t{1} << 48;
/// What the checks for that are called. The reader makes them, so they are not written.
constexpr std::string_view size_check = "the limit on sizes";
/// An attribute that is a plain integer, such as a stride or a dilation.
constexpr int64_t attribute = INT32_MAX;

}  // namespace vitrify::file::limits

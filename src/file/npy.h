#pragma once

#include <vector>

#include "file/array.h"

/// NumPy's file of one array.
namespace vitrify::file {

/// Whether the bytes start as such a file does.
bool is_npy(const Bytes& bytes);

/// Takes versions 1 to 3, in either order of axes and of bytes. The array shares `bytes` if they
/// need no rearranging. Throws `BadFile`.
Array read_npy(const Bytes& bytes);

/// NumPy has every dtype but bfloat16.
bool npy_can_hold(DType dtype);

/// The pieces of the file.
std::vector<Bytes> write_npy(const Array& array);

}  // namespace vitrify::file

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "deploy/signature.h"

/// Things as people read them.
namespace vitrify::run {

/// Such as "float32[batch, 3]".
std::string describe_type(const deploy::Port& port);
/// Such as "97.5 MiB".
std::string describe_bytes(int64_t bytes);
/// Such as "1.25 ms".
std::string describe_seconds(double seconds);
/// Such as "1 kernel" or "2 kernels".
std::string describe_count(int64_t count, std::string_view noun);
/// The first few elements, in row-major order.
std::string describe_elements(const file::Array& array);

}  // namespace vitrify::run

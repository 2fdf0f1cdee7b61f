#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "deploy/signature.h"
#include "vitrify/vitrify.h"

/// Checks what a C caller passes, and converts it.
namespace vitrify::api {

vitrify_dtype to_c(DType dtype);

/// Errors call the tensor by its role, such as "input", and its name.
file::View view_of(const vitrify_tensor& tensor, std::string_view role, std::string_view name);

/// Demands one tensor for each port.
std::vector<file::View> views_of(const vitrify_tensor* tensors, size_t count, std::string_view role,
                                 std::span<const deploy::Port> ports);

/// With the members that the caller's release lacked at their defaults, and with `threads` in place
/// of a count of 0.
vitrify_options read_options(const vitrify_options* options, int threads = 0);

template <typename T>
T* non_null(T* pointer, const char* name) {
  require(pointer != nullptr, "the argument '{}' is NULL", name);
  return pointer;
}

/// Refuses a structure that was not initialised, or in which a later release's member is set.
void check_size(const void* structure, uint32_t size, size_t known, std::string_view name);

}  // namespace vitrify::api

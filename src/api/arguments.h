#pragma once

#include <span>
#include <string_view>
#include <vector>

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

/// The number of threads that `options` asks for, or else `otherwise`.
int threads_of(const vitrify_options* options, int otherwise);

}  // namespace vitrify::api

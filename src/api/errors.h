#pragma once

#include "vitrify/vitrify.h"

namespace vitrify::api {

/// The exception that is being handled, as an error for C.
vitrify_error* current_error() noexcept;

/// Runs `body`, and returns what it throws.
template <typename Body>
vitrify_error* guard(const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (...) {
    return current_error();
  }
}

}  // namespace vitrify::api

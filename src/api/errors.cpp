#include "errors.h"

#include <new>
#include <string>

#include "base/error.h"

struct vitrify_error {
  vitrify_code code;
  std::string message;
};

namespace vitrify::api {
namespace {

/// Made ahead of need, and never freed.
vitrify_error out_of_memory{VITRIFY_OUT_OF_MEMORY, "out of memory"};

vitrify_code code_of(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::Invalid: return VITRIFY_INVALID_ARGUMENT;
    case ErrorKind::Unsupported: return VITRIFY_UNSUPPORTED;
    case ErrorKind::IndexRange: return VITRIFY_INDEX_OUT_OF_RANGE;
    case ErrorKind::DivisionByZero: return VITRIFY_DIVISION_BY_ZERO;
    case ErrorKind::BadFile: return VITRIFY_BAD_FILE;
    case ErrorKind::Device: return VITRIFY_DEVICE_ERROR;
    case ErrorKind::System: return VITRIFY_SYSTEM_ERROR;
    case ErrorKind::Interrupted:  // Nothing in this interface asks for it.
    case ErrorKind::Internal: break;
  }
  return VITRIFY_INTERNAL_ERROR;
}

vitrify_error* make_error(vitrify_code code, const char* message) noexcept {
  try {
    return new vitrify_error{code, message};
  } catch (const std::bad_alloc&) {
    return &out_of_memory;
  }
}

}  // namespace

vitrify_error* current_error() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return make_error(code_of(error.kind()), error.what());
  } catch (const std::bad_alloc&) {
    return &out_of_memory;
  } catch (const std::exception& error) {
    return make_error(VITRIFY_INTERNAL_ERROR, error.what());
  } catch (...) {
    return make_error(VITRIFY_INTERNAL_ERROR, "an unknown exception");
  }
}

}  // namespace vitrify::api

vitrify_code vitrify_error_code(const vitrify_error* error) {
  return error != nullptr ? error->code : VITRIFY_OK;
}

const char* vitrify_error_message(const vitrify_error* error) {
  return error != nullptr ? error->message.c_str() : "no error";
}

void vitrify_error_free(vitrify_error* error) {
  if (error != &vitrify::api::out_of_memory) delete error;
}

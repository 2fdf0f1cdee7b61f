#include <exception>
#include <map>
#include <string>

#include "base/error.h"
#include "bindings.h"

namespace vitrify::bindings {
namespace {

using Exceptions = std::map<ErrorKind, nb::handle>;

nb::handle define(nb::module_& module, const char* name, nb::handle bases) {
  const std::string qualified = std::string("vitrify._core.") + name;
  PyObject* type = PyErr_NewException(qualified.c_str(), bases.ptr(), nullptr);
  if (!type) throw nb::python_error();
  module.attr(name) = nb::handle(type);
  return type;
}

void translate(const std::exception_ptr& thrown, void* exceptions) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // What a signal's handler has raised, such as SystemExit, is already pending.
    if (error.kind() == ErrorKind::Interrupted && PyErr_Occurred()) return;
    if (error.kind() == ErrorKind::System) {
      // Given a number, OSError becomes the subclass that fits, such as FileNotFoundError.
      PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.number(), error.what()).ptr());
      return;
    }
    PyErr_SetString(static_cast<Exceptions*>(exceptions)->at(error.kind()).ptr(), error.what());
  }
}

}  // namespace

// nanobind itself turns `std::bad_alloc` into MemoryError.
void bind_errors(nb::module_& module) {
  const nb::handle base = define(module, "Error", PyExc_RuntimeError);
  // PyTorch raises IndexError from some operations and RuntimeError from others, and a fused
  // kernel may hold both, so its error is both.
  const auto also = [&](PyObject* builtin) { return nb::make_tuple(base, nb::handle(builtin)); };
  static Exceptions exceptions{
      {ErrorKind::Invalid, base},
      {ErrorKind::Unsupported, define(module, "Unsupported", base)},
      {ErrorKind::IndexRange, define(module, "IndexOutOfRange", also(PyExc_IndexError))},
      {ErrorKind::DivisionByZero, define(module, "DivisionByZero", also(PyExc_ZeroDivisionError))},
      {ErrorKind::BadFile, define(module, "BadFile", also(PyExc_ValueError))},
      {ErrorKind::Device, define(module, "DeviceError", PyExc_RuntimeError)},
      {ErrorKind::Interrupted, PyExc_KeyboardInterrupt},
      {ErrorKind::Internal, define(module, "InternalError", base)},
  };
  nb::register_exception_translator(translate, &exceptions);
}

}  // namespace vitrify::bindings

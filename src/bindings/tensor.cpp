#include "tensor.h"

#include <algorithm>

namespace vitrify::bindings {
namespace {

/// Interned strings, which spare each access a look-up by text. They are never freed.
struct Names {
  nb::handle data_ptr = PyUnicode_InternFromString("data_ptr");
  nb::handle dtype = PyUnicode_InternFromString("dtype");
  nb::handle get_device = PyUnicode_InternFromString("get_device");
  nb::handle is_cpu = PyUnicode_InternFromString("is_cpu");
  nb::handle is_inference = PyUnicode_InternFromString("is_inference");
  nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  nb::handle shape = PyUnicode_InternFromString("shape");
  nb::handle stride = PyUnicode_InternFromString("stride");
  nb::handle version = PyUnicode_InternFromString("_version");
};

const Names& names() {
  static const Names interned;
  return interned;
}

}  // namespace

bool Layout::is_constant() const {
  return std::ranges::all_of(shape, &Extent::is_constant) &&
         std::ranges::all_of(strides, &Extent::is_constant);
}

bool Layout::is_empty(std::span<const int64_t> sizes) const {
  return std::ranges::any_of(shape, [&](const Extent& size) { return size.evaluate(sizes) == 0; });
}

nb::object to_tuple(const Shape& extents, std::span<const int64_t> sizes) {
  nb::object tuple = nb::steal(PyTuple_New(std::ssize(extents)));
  if (!tuple) throw nb::python_error();
  for (Py_ssize_t axis = 0; axis < std::ssize(extents); ++axis) {
    PyTuple_SetItem(tuple.ptr(), axis, nb::int_(extents[axis].evaluate(sizes)).release().ptr());
  }
  return tuple;
}

void* data_of(nb::handle tensor) {
  void* data = PyLong_AsVoidPtr(tensor.attr(names().data_ptr)().ptr());
  if (!data && PyErr_Occurred()) throw nb::python_error();
  return data;
}

bool has_version(nb::handle tensor) { return !nb::cast<bool>(tensor.attr(names().is_inference)()); }

uint64_t version_of(nb::handle tensor) {
  const nb::object version = nb::getattr(tensor, names().version, nb::none());
  return version.is_none() ? 0 : nb::cast<uint64_t>(version) + 1;
}

bool has_layout(nb::handle tensor, const Layout& layout, std::span<const int64_t> sizes) {
  const bool is_there = layout.device < 0
                            ? nb::cast<bool>(tensor.attr(names().is_cpu))
                            : nb::cast<int>(tensor.attr(names().get_device)()) == layout.device;
  if (!nb::getattr(tensor, names().dtype).is(layout.dtype) || !is_there ||
      nb::cast<bool>(tensor.attr(names().is_neg)())) {
    return false;
  }
  const auto shape = nb::cast<nb::tuple>(tensor.attr(names().shape));
  const auto strides = nb::cast<nb::tuple>(tensor.attr(names().stride)());
  if (shape.size() != layout.shape.size()) return false;
  bool strides_match = true;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const auto size = nb::cast<int64_t>(shape[axis]);
    if (size != layout.shape[axis].evaluate(sizes)) return false;
    if (size > 1 && nb::cast<int64_t>(strides[axis]) != layout.strides[axis].evaluate(sizes)) {
      strides_match = false;
    }
  }
  return strides_match || layout.is_empty(sizes);
}

}  // namespace vitrify::bindings

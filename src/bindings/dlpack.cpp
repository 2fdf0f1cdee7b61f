// Takes and gives tensors by DLPack, whichever library they belong to.

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "bindings.h"
#include "deploy/model.h"

namespace vitrify::bindings {
namespace {

constexpr std::array dtypes{DType::Bool, DType::U8,  DType::I8,   DType::I16, DType::I32,
                            DType::I64,  DType::F16, DType::BF16, DType::F32, DType::F64};

nb::dlpack::dtype to_dlpack(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  const Code code = dtype == DType::Bool   ? Code::Bool
                    : dtype == DType::BF16 ? Code::Bfloat
                    : dtype == DType::U8   ? Code::UInt
                    : is_float(dtype)      ? Code::Float
                                           : Code::Int;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_in_bytes(dtype)), 1};
}

/// Another library's tensor, which that library keeps for as long as this lives.
struct Borrowed {
  nb::ndarray<nb::ro> tensor;

  /// Nothing if no program takes its dtype.
  std::optional<file::View> view() const {
    const auto* dtype = std::ranges::find(dtypes, tensor.dtype(), to_dlpack);
    if (dtype == dtypes.end()) return std::nullopt;
    // NOLINTNEXTLINE(*-const-cast): Python checks before it lets a program write
    file::View view{*dtype, {}, {}, const_cast<void*>(tensor.data())};
    for (size_t axis = 0; axis < tensor.ndim(); ++axis) {
      view.shape.push_back(static_cast<int64_t>(tensor.shape(axis)));
      view.strides.push_back(tensor.stride(axis) * size_in_bytes(*dtype));
    }
    return view;
  }
};

}  // namespace

void bind_dlpack(nb::module_& module) {
  nb::class_<Borrowed>(module, "Borrowed")
      .def(nb::init<nb::ndarray<nb::ro>>(), nb::arg("capsule").noconvert())
      .def_static(
          "for_writing",
          [](const nb::ndarray<>& tensor) { return Borrowed{nb::ndarray<nb::ro>(tensor)}; },
          nb::arg("capsule").noconvert())
      .def("view", &Borrowed::view);

  module.def(
      "to_capsule",
      [](nb::handle owner, std::optional<int> ordinal) {
        const file::View view = nb::cast<const file::Array&>(owner).view();
        const std::vector<size_t> shape(view.shape.begin(), view.shape.end());
        return nb::ndarray<>(
            view.data, shape.size(), shape.data(), owner, nullptr, to_dlpack(view.dtype),
            ordinal ? nb::device::cuda::value : nb::device::cpu::value, ordinal.value_or(0));
      },
      nb::arg("array"), nb::arg("ordinal").none());
  module.def("allocate_on_host", &deploy::allocate);
}

}  // namespace vitrify::bindings

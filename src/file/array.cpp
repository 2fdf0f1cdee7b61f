#include "file/array.h"

#include <algorithm>
#include <cstring>

#include "base/checked.h"

namespace vitrify::file {
namespace {

bool is_empty(const Integers& shape) { return std::ranges::count(shape, 0) > 0; }

struct Axis {
  int64_t size;
  int64_t from;
  int64_t to;
};

/// A known size lets the copy of one element compile to a move.
template <size_t bytes>
void copy_row(const std::byte* from, std::byte* to, const Axis& axis) {
  if (axis.from == bytes && axis.to == bytes) {
    std::memcpy(to, from, axis.size * bytes);
    return;
  }
  for (int64_t i = 0; i < axis.size; ++i)
    std::memcpy(to + i * axis.to, from + i * axis.from, bytes);
}

template <size_t bytes>
void copy_axes(const std::byte* from, std::byte* to, std::span<const Axis> axes) {
  if (axes.size() == 1) return copy_row<bytes>(from, to, axes[0]);
  for (int64_t i = 0; i < axes[0].size; ++i) {
    copy_axes<bytes>(from + i * axes[0].from, to + i * axes[0].to, axes.subspan(1));
  }
}

}  // namespace

Integers View::steps() const {
  require(strides.empty() || strides.size() == shape.size(), "each axis needs its stride");
  if (!strides.empty()) return strides;
  Integers result(shape.size(), size_in_bytes(dtype));
  for (size_t axis = shape.size(); axis-- > 1;) {
    result[axis - 1] = checked::multiply(result[axis], shape[axis]);
  }
  return result;
}

bool View::is_dense() const {
  if (is_empty(shape)) return true;
  int64_t expected = size_in_bytes(dtype);
  if (reinterpret_cast<uintptr_t>(data) % expected != 0) return false;
  for (size_t axis = strides.size(); axis-- > 0;) {
    if (shape.at(axis) > 1 && strides[axis] != expected) return false;
    expected = checked::multiply(expected, shape[axis]);
  }
  return true;
}

Array Array::copy(const View& view) {
  const auto write = [&](std::byte* data) {
    copy_elements(view, {view.dtype, view.shape, {}, data});
  };
  return {view.dtype, view.shape, Bytes::fill(count_bytes(view.dtype, view.shape), write)};
}

Array Array::borrow(const View& view) {
  if (!view.is_dense()) return copy(view);
  const size_t size = count_bytes(view.dtype, view.shape);
  return {view.dtype, view.shape, {nullptr, {static_cast<const std::byte*>(view.data), size}}};
}

View Array::view() const { return {dtype, shape, {}, const_cast<std::byte*>(bytes.data())}; }

int64_t count_bytes(DType dtype, const Integers& shape) {
  int64_t bytes = size_in_bytes(dtype);
  for (const int64_t size : shape) {
    require(size >= 0, "{} has a negative size", describe(dtype, shape));
    // The other sizes of an empty tensor still make its strides.
    bytes = checked::multiply(bytes, std::max<int64_t>(size, 1));
  }
  return is_empty(shape) ? 0 : bytes;
}

void copy_elements(const View& from, const View& to) {
  expect(from.dtype == to.dtype && from.shape == to.shape, "a copy keeps its type");
  if (is_empty(from.shape)) return;
  const Integers from_steps = from.steps();
  const Integers to_steps = to.steps();
  std::vector<Axis> axes{{1, 0, 0}};
  for (size_t i = 0; i < from.shape.size(); ++i) {
    const Axis axis{from.shape[i], from_steps[i], to_steps[i]};
    if (axis.size == 1) continue;
    Axis& outer = axes.back();
    if (outer.from == axis.from * axis.size && outer.to == axis.to * axis.size) {
      outer = {outer.size * axis.size, axis.from, axis.to};
    } else {
      axes.push_back(axis);
    }
  }
  const auto* source = static_cast<const std::byte*>(from.data);
  auto* target = static_cast<std::byte*>(to.data);
  switch (size_in_bytes(from.dtype)) {
    case 1: return copy_axes<1>(source, target, axes);
    case 2: return copy_axes<2>(source, target, axes);
    case 4: return copy_axes<4>(source, target, axes);
    default: return copy_axes<8>(source, target, axes);
  }
}

Type type_of(DType dtype, const Integers& shape) { return {dtype, {shape.begin(), shape.end()}}; }

Integers evaluate(const Shape& shape, std::span<const int64_t> symbols) {
  Integers sizes;
  for (const Extent& size : shape) sizes.push_back(size.evaluate(symbols));
  return sizes;
}

std::string describe(DType dtype, const Integers& shape) {
  return std::string(name(dtype)) + to_string(type_of(dtype, shape).shape);
}

}  // namespace vitrify::file

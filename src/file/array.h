#pragma once

#include <string>

#include "file/bytes.h"
#include "graph/operation.h"

namespace vitrify::file {

/// A tensor in somebody else's memory, which need not be aligned.
struct View {
  DType dtype;
  Integers shape;
  Integers strides;  ///< In bytes, of either sign. With none, it is row-major.
  void* data = nullptr;

  /// The strides, also where there are none.
  Integers steps() const;
  /// Whether it is row-major and aligned for its elements.
  bool is_dense() const;
};

/// A row-major tensor, aligned for its elements, that keeps its memory alive.
struct Array {
  DType dtype;
  Integers shape;
  Bytes bytes;

  static Array copy(const View& view);
  /// A copy only if the view is not dense. Otherwise the view's memory must outlive it.
  static Array borrow(const View& view);
  /// It is only to be read.
  View view() const;
};

/// The size of a row-major tensor. Throws if a size is negative or the product overflows.
int64_t count_bytes(DType dtype, const Integers& shape);

/// Copies between tensors of one dtype and shape that do not overlap.
void copy_elements(const View& from, const View& to);

Type type_of(DType dtype, const Integers& shape);
/// Each size's value, given each symbol's.
Integers evaluate(const Shape& shape, std::span<const int64_t> symbols);

/// Such as "float32[1, 3]".
std::string describe(DType dtype, const Integers& shape);

}  // namespace vitrify::file

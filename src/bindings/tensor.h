#pragma once

#include <span>

#include "bindings.h"
#include "graph/operation.h"

/// Reads PyTorch's tensors through their Python attributes, which every release keeps.
namespace vitrify::bindings {

/// How a graph expects a tensor to lie in memory.
struct Layout {
  nb::object dtype;  ///< A `torch.dtype`.
  Shape shape;
  Shape strides;
  int device = -1;  ///< The number of its GPU, if it is on one.

  bool is_constant() const;
  bool is_empty(std::span<const int64_t> sizes) const;
};

nb::object to_tuple(const Shape& extents, std::span<const int64_t> sizes);

void* data_of(nb::handle tensor);
/// Whether the tensor counts the writes to it. Those made under `inference_mode` do not.
bool has_version(nb::handle tensor);
/// One more than the tensor's count of writes, or 0 if it keeps none.
uint64_t version_of(nb::handle tensor);
/// Whether reading the tensor's memory as `layout` gives its elements.
bool has_layout(nb::handle tensor, const Layout& layout, std::span<const int64_t> sizes);

}  // namespace vitrify::bindings

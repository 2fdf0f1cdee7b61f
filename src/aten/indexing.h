#pragma once

#include <optional>
#include <vector>

#include "aten/tensor.h"

namespace vitrify::aten {

/// An entry for each leading axis. An empty one takes the whole axis.
using Indices = std::vector<std::optional<Tensor>>;

/// The elements that some indices name, as `op::Gather` and `op::Scatter` take them.
struct Selection {
  Axes from;
  Tensors indices;  ///< Each broadcasts to `shape`.
  Shape shape;
};

/// The `from` of a gather or a scatter that indexes one axis, and follows the others.
Axes indexed_along(const Tensor& x, int64_t dim);

/// NumPy's advanced indexing. The indices broadcast together, and their axes take the place of
/// the indexed ones if those are neighbours, or else come first.
Selection select_advanced(const Tensor& x, Indices indices);

/// Replaces an axis with the axes of `index`.
Selection select_along(const Tensor& x, int64_t dim, const Tensor& index);

/// Lets an index count from the end. One that is still negative is out of range.
Tensor wrap(const Tensor& index, const Extent& size);

inline Tensor at_least_vector(const Tensor& x) { return x.rank() == 0 ? x.unsqueeze(0) : x; }

/// `op::Scatter`, with `updates` and the indices broadcast to the selection's shape. Only a fold
/// widens 16-bit floats, so a cache that is written to stays one chain of scatters.
Tensor scatter(const Tensor& x, const Selection& selection, const Tensor& updates,
               std::optional<ElementOp> function = std::nullopt);

/// Scatters along one axis. `index` has the rank of `x`, and names a place for each update.
Tensor scatter_along(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& updates,
                     std::optional<ElementOp> function = std::nullopt);

/// `x`, which raises as it is computed unless `holds`, a bool of rank 0, is true.
Tensor checked(Tensor x, Tensor holds);

}  // namespace vitrify::aten

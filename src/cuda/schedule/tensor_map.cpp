#include "cuda/schedule/tensor_map.h"

#include "cuda/select/operations.h"
#include "fusion/product.h"

namespace vitrify::cuda {
namespace {

int box_depth(DType dtype) { return bulk_chunks * chunk_length(dtype); }

bool is_in_chunks(const Extent& elements, DType dtype) {
  return divide_exactly(elements, chunk_length(dtype)).has_value();
}

/// An axis of one element has no stride of its own, but the map needs one.
std::optional<Extent> mapped_stride(const std::optional<Extent>& stride, const Extent& size,
                                    DType dtype) {
  if (size == 1) return chunk_length(dtype);
  const bool fits = stride && *stride != 0 && stride->range().low >= 0;
  return fits && is_in_chunks(*stride, dtype) ? stride : std::nullopt;
}

/// The last value of a sum of terms that are never negative and only grow with their variables.
std::optional<Extent> greatest(const Extent& index) {
  bool grows = true;
  const auto check = [&](const Extent& sum) {
    for (const Term& term : sum.terms()) grows &= term.coefficient > 0;
  };
  check(index);
  index.for_each_atom([&](const Atom& atom) {
    grows &= atom.range.low >= 0;
    if (!atom.has_variables || atom.kind == Atom::Kind::Variable) return;
    grows &= !atom.right.has_variables();
    check(atom.left);
  });
  if (!grows) return std::nullopt;
  return index.substitute([](const Atom& atom) {
    return atom.kind == Atom::Kind::Variable ? std::optional(atom.left - 1) : std::nullopt;
  });
}

/// A matrix's offset, as `origin + batch + pitch * row + depth`.
struct Parts {
  Access origin;
  Extent pitch;
  Extent batch;
  Extent last_batch;
};

std::optional<Parts> take_apart(const Access& matrix, const Loop& rows, const Loop& depth) {
  const auto pitch =
      mapped_stride(stride_along(matrix.offset, rows.variable), rows.extent, matrix.dtype);
  if (!pitch || stride_along(matrix.offset, depth.variable) != 1) return std::nullopt;
  const Extent rest = matrix.offset - terms_with(matrix.offset, {rows.variable, depth.variable});
  const Extent batch = terms_with(rest, rest.variables());
  const std::optional<Extent> last = greatest(batch);
  if (!last || !is_in_chunks(batch, matrix.dtype) || !is_in_chunks(rest, matrix.dtype))
    return std::nullopt;
  return Parts{{matrix.slot, matrix.dtype, rest - batch}, *pitch, batch, *last};
}

}  // namespace

void TensorMap::for_each_extent(const std::function<void(const Extent&)>& visit) const {
  visit(origin.offset);
  for (const Axis& axis : axes)
    std::ranges::for_each(Shape{axis.size, axis.stride, axis.coordinate}, visit);
  for (const Window& window : windows) visit(window.tap);
}

std::optional<TensorMap> map_matrix(const Access& matrix, const Loop& rows, const Loop& depth,
                                    int count) {
  const std::optional<Parts> parts = take_apart(matrix, rows, depth);
  if (!parts) return std::nullopt;
  TensorMap map{parts->origin,
                {{depth.extent, 1, box_depth(matrix.dtype), depth.index()},
                 {rows.extent, parts->pitch, count, rows.index()}}};
  // One axis that counts chunks serves any batch.
  if (const int chunk = chunk_length(matrix.dtype); parts->batch != 0) {
    map.axes.push_back(
        {floor_div(parts->last_batch, chunk) + 1, chunk, 1, floor_div(parts->batch, chunk)});
  }
  return map;
}

std::optional<TensorMap> map_interleaved(const Access& matrix, const Loop& rows, const Loop& depth,
                                         int count) {
  const std::optional<Parts> parts = take_apart(matrix, rows, depth);
  const std::optional<Extent> pieces = divide_exactly(rows.extent, piece_columns);
  if (!parts || !pieces || count % piece_columns != 0) return std::nullopt;
  // No axis is left for the batch. It joins the depth, which must then need no zeros after it.
  const Extent length = parts->last_batch + depth.extent;
  if (parts->batch != 0 &&
      (!divide_exactly(depth.extent, box_depth(matrix.dtype)) || length.range().high > INT32_MAX)) {
    return std::nullopt;
  }
  const Extent& pitch = parts->pitch;
  return TensorMap{parts->origin,
                   {{length, 1, box_depth(matrix.dtype), parts->batch + depth.index()},
                    {2, pitch, 2},
                    {4, pitch * 8, 4},
                    {4, pitch * 2, 4},
                    {*pieces, pitch * piece_columns, count / piece_columns,
                     floor_div(rows.index(), piece_columns)}}};
}

std::optional<TensorMap> map_windows(const Kernel& kernel, int count) {
  constexpr int most_axes = 3;
  constexpr int longest_step = 8;
  const Convolution& how = *fusion::attributes_of<Convolution>(kernel.as<op::Target>());
  const int spatial = static_cast<int>(how.taps.size());
  if (!how.windows || spatial == 0 || spatial > most_axes) return std::nullopt;
  const auto& [sizes, strides, corner, within] = *how.windows;
  Access origin = kernel.operands[0];
  origin.offset = origin.offset - dot(corner, strides) - dot(within, strides);
  const Extent& channels = sizes.back();
  const Extent& groups = sizes.end()[-2];
  if (origin.offset.has_variables() || !is_in_chunks(origin.offset, origin.dtype) ||
      strides.back() != 1 || (groups != 1 && strides.end()[-2] != channels) ||
      !divide_exactly(channels, box_depth(origin.dtype))) {
    return std::nullopt;
  }

  TensorMap map{origin, {}, {}, count};
  map.axes.push_back(
      {groups * channels, 1, box_depth(origin.dtype), corner.end()[-2] * channels + corner.back()});
  for (int axis = spatial; axis >= 0; --axis) {
    const std::optional<Extent> stride = mapped_stride(strides[axis], sizes[axis], origin.dtype);
    if (!stride) return std::nullopt;
    map.axes.push_back({sizes[axis], *stride, 1, corner[axis]});
  }
  // The axes share 16 bits for each corner, and 16 for their taps.
  const int64_t limit = int64_t{1} << (16 / spatial - 1);
  const op::Convolution& geometry = how.geometry;
  for (int i = spatial - 1; i >= 0; --i) {
    if (!how.taps[i].is_constant() || geometry.strides[i] > longest_step) return std::nullopt;
    const int64_t reach =
        (how.taps[i].constant_term() - 1) * geometry.dilations[i] + (how.upsamples ? 1 : 0);
    for (const int64_t distance : {reach, geometry.before[i], geometry.after[i]}) {
      if (distance < 0 || distance >= limit) return std::nullopt;
    }
    map.windows.push_back({static_cast<int>(-geometry.before[i]),
                           static_cast<int>(geometry.after[i] - reach),
                           static_cast<int>(geometry.strides[i]), within[i + 1]});
  }
  return map;
}

}  // namespace vitrify::cuda

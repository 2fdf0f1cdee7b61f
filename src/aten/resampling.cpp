// Resizing, one axis at a time, and sampling at coordinates that come from a tensor.

#include <array>
#include <cmath>

#include "aten/table.h"

namespace vitrify::aten {
namespace {

using std::optional;

enum class Mode : uint8_t { Nearest, NearestExact, Linear, Cubic, SmoothLinear, SmoothCubic };

/// One axis that is resized.
struct Resize {
  int axis;
  Extent from;
  Extent to;
  optional<double> factor;  ///< As the user gave it, which rounding may set apart from `to / from`.
  bool align_corners;

  /// The distance in the input between neighbouring outputs.
  Tensor step(Graph& graph, DType dtype) const {
    if (align_corners) {
      return Operand((from - 1) * min(to - 1, 1)).to(graph, dtype) / max(to - 1, 1);
    }
    return factor ? Operand(1 / *factor).to(graph, dtype) : Operand(from).to(graph, dtype) / to;
  }
};

/// How often each input is repeated, if eager's float32 arithmetic comes to just that.
optional<int64_t> whole_factor(const Resize& resize, bool exact) {
  const optional<Extent> ratio = divide_exactly(resize.to, resize.from);
  if (!ratio || !ratio->is_constant()) return std::nullopt;
  const int64_t times = ratio->constant_term();
  const auto real_times = static_cast<double>(times);
  if (resize.factor.value_or(real_times) != real_times) return std::nullopt;
  // The step is then rounded upwards, or not at all, so no product falls short of a whole number.
  const double step = static_cast<float>(1 / real_times);
  return exact || step * real_times >= 1 ? optional(times) : std::nullopt;
}

Tensor nearest(const Tensor& x, const Resize& resize, bool exact) {
  if (const auto times = whole_factor(resize, exact)) return x.repeat_each(resize.axis, *times);
  Graph& graph = x.graph();
  const Tensor i = iota(graph, resize.to);
  const Tensor centre = exact ? i.to(DType::F32) + 0.5 : i.to(DType::F32);
  Tensor index = minimum((centre * resize.step(graph, DType::F32)).to(DType::I64), resize.from - 1);
  if (!exact && resize.factor && x.rank() > 3) {
    // In two and three dimensions, eager overlooks the factor if the size stays or doubles.
    const Tensor to = Operand(resize.to).to(graph, DType::I64);
    index = where(equal(to, resize.from), i, where(equal(to, resize.from * 2), i / 2, index));
  }
  return x.take(resize.axis, index);
}

/// Keys' cubic at a distance of at most 1, and at one between 1 and 2.
Tensor cubic_near(const Tensor& t, double a) { return ((a + 2) * t - (a + 3)) * t * t + 1; }
Tensor cubic_far(const Tensor& t, double a) { return ((a * t - 5 * a) * t + 8 * a) * t - 4 * a; }

/// An input, by its offset from the one at or before a coordinate, and its share of the result.
struct Tap {
  int offset;
  Tensor weight;
};

std::vector<Tap> taps(const Tensor& fraction, Mode mode) {
  if (mode == Mode::Linear) return {{0, 1 - fraction}, {1, fraction}};
  constexpr double a = -0.75;
  return {{-1, cubic_far(fraction + 1, a)},
          {0, cubic_near(fraction, a)},
          {1, cubic_near(1 - fraction, a)},
          {2, cubic_far(2 - fraction, a)}};
}

Tensor interpolate(const Tensor& x, const Resize& resize, Mode mode) {
  if (resize.from == resize.to && (mode == Mode::Linear || !resize.factor)) return x;
  Graph& graph = x.graph();
  const Tensor i = iota(graph, resize.to).to(x.dtype());
  const Tensor step = resize.step(graph, x.dtype());
  Tensor source = resize.align_corners ? step * i : step * (i + 0.5) - 0.5;
  if (mode == Mode::Linear) {
    const Tensor size_stays = equal(Operand(resize.to).to(graph, DType::I64), resize.from);
    source = maximum(source, 0);
    if (resize.factor && !resize.to.is_constant()) source = where(size_stays, i, source);
  }
  const Tensor whole = minimum(floor(source), resize.from - 1);
  optional<Tensor> sum;
  for (const Tap& tap : taps(clamp(source - whole, 0, 1), mode)) {
    const Tensor index = clamp(whole.to(DType::I64) + tap.offset, 0, resize.from - 1);
    const Tensor term = x.take(resize.axis, index) * tap.weight.along(resize.axis, x.rank());
    sum = sum ? *sum + term : term;
  }
  return *sum;
}

/// Pillow's antialiasing: when shrinking, the filter is stretched to cover every input.
Tensor interpolate_smoothly(const Tensor& x, const Resize& resize, Mode mode) {
  if (resize.from == resize.to) return x;
  Graph& graph = x.graph();
  const int radius = mode == Mode::SmoothLinear ? 1 : 2;
  const Tensor step = resize.step(graph, x.dtype());
  const Tensor stretch = maximum(step, 1);
  const Tensor centre = (step * (iota(graph, resize.to).to(x.dtype()) + 0.5)).unsqueeze(1);
  const Tensor first = maximum((centre - stretch * radius + 0.5).to(DType::I64), 0);
  const Tensor end = minimum((centre + stretch * radius + 0.5).to(DType::I64), resize.from);
  const Extent largest_step = ceil_div(resize.from, max(resize.to - 1, 1));
  const Tensor index = first + iota(graph, min(largest_step * (2 * radius) + 1, resize.from));

  const Tensor t = abs((index.to(x.dtype()) - centre + 0.5) / stretch);
  constexpr double a = -0.5;
  const Tensor filter = radius == 1 ? 1 - t : where(t < 1, cubic_near(t, a), cubic_far(t, a));
  const Tensor weights = where((index < end) & (t < radius), filter, 0);
  const Tensor total = weights.sum({1});
  Shape laid = index.shape();
  laid.resize(x.rank() + 1 - resize.axis, 1);
  const Tensor shares = where(equal(total, 0), weights, weights / total).reshape(laid);
  const Tensor inputs = x.take(resize.axis, minimum(index, end - 1));
  return (inputs * shares).sum({resize.axis + 1}).squeeze({resize.axis + 1});
}

/// Serves both overloads of each mode, which end in a list of factors or in one for each axis.
template <Mode mode>
Tensor upsample(const Site& site, Tensor x) {
  constexpr bool is_nearest = mode == Mode::Nearest || mode == Mode::NearestExact;
  support_only(is_nearest || is_float(x.dtype()), "eager interpolates bytes in fixed point");
  const std::vector<Argument>& arguments = site.call.arguments;
  const bool align_corners = !is_nearest && read(site, arguments.at(2), As<bool>{});
  std::vector<double> factors;
  for (size_t i = is_nearest ? 2 : 3; i < arguments.size(); ++i) {
    const auto given = read(site, arguments[i], As<std::vector<double>>{});
    factors.insert(factors.end(), given.begin(), given.end());
    if (given.empty()) factors.push_back(0);
  }
  factors.resize(x.axes_from(2).size());

  for (int axis = x.rank() - 1; axis >= 2; --axis) {
    const double factor = factors[axis - 2];
    const Resize resize{axis, x.size(axis), site.traced().shape.at(axis),
                        factor > 0 ? optional(factor) : std::nullopt, align_corners};
    if (is_nearest) {
      x = nearest(x, resize, mode == Mode::NearestExact);
    } else if (mode == Mode::Linear || mode == Mode::Cubic) {
      x = interpolate(x.widen(), resize, mode);
    } else {
      x = interpolate_smoothly(x.widen(), resize, mode);
    }
  }
  return x;
}

/// What `grid_sample` reads beyond the edges, in the order of its argument.
enum class Outside : uint8_t { Zeros, Border, Reflection };

/// Brings a coordinate, in pixels, within the input, unless zeros lie outside.
Tensor confine(Tensor coordinate, const Extent& size, Outside outside, bool align_corners) {
  if (outside == Outside::Zeros) return coordinate;
  if (outside == Outside::Reflection) {
    const double low = align_corners ? 0 : -0.5;
    const Extent period = max(align_corners ? size - 1 : size, 1) * 2;
    const Tensor phase = fmod(abs(coordinate - low), period);
    coordinate = minimum(phase, period - phase) + low;
  }
  return where(coordinate > 0, minimum(coordinate, size - 1), 0);
}

/// The taps of the axes so far, combined: where to read, whether that is inside, and the weight.
struct Corner {
  Tensors indices;
  Tensor is_inside;
  Tensor weight;
};

Tensor grid_sample(const Site& site, Wide x, Wide grid, int64_t interpolation, int64_t padding,
                   bool align_corners) {
  require(interpolation >= 0 && interpolation <= 2 && padding >= 0 && padding <= 2,
          "there is no such mode");
  const Mode mode = std::array{Mode::Linear, Mode::Nearest, Mode::Cubic}[interpolation];
  const auto outside = static_cast<Outside>(padding);
  const Tensor one = Operand(1).to(site.graph, x.dtype());
  std::vector<Corner> corners{{{}, Operand(true).to(site.graph, DType::Bool), one}};
  Axes from{0, 1};
  for (const int axis : x.axes_from(2)) {
    const Extent size = x.size(axis);
    const Tensor unit = grid.slice(-1, x.rank() - 1 - axis, 1).move_axis(-1, 1) + 1;
    Tensor coordinate = align_corners ? unit / 2 * (size - 1) : (unit * size - 1) / 2;
    // The cubic confines each tap instead.
    if (mode != Mode::Cubic) coordinate = confine(coordinate, size, outside, align_corners);
    const Tensor whole = mode == Mode::Nearest ? round(coordinate) : floor(coordinate);

    std::vector<Corner> extended;
    for (const Tap& tap :
         mode == Mode::Nearest ? std::vector<Tap>{{0, one}} : taps(coordinate - whole, mode)) {
      Tensor at = whole + tap.offset;
      if (mode == Mode::Cubic) at = confine(at, size, outside, align_corners);
      const Tensor is_inside = (at >= 0) & (at < size);
      for (Corner corner : corners) {
        corner.indices.push_back(where(is_inside, at, 0).to(DType::I64));
        extended.push_back(
            {corner.indices, corner.is_inside * is_inside, corner.weight * tap.weight});
      }
    }
    corners = std::move(extended);
    from.push_back(op::Gather::indexed);
  }
  optional<Tensor> sum;
  for (const Corner& corner : corners) {
    const Tensor input = x.gather(from, corner.indices, site.traced().shape);
    const Tensor term = where(corner.is_inside, input, 0) * corner.weight;
    sum = sum ? *sum + term : term;
  }
  return *sum;
}

}  // namespace

void add_resampling(Table& table) {
  table.add(
      "upsample_nearest1d upsample_nearest1d.vec upsample_nearest2d upsample_nearest2d.vec "
      "upsample_nearest3d upsample_nearest3d.vec",
      upsample<Mode::Nearest>);
  table.add(
      "_upsample_nearest_exact1d _upsample_nearest_exact1d.vec _upsample_nearest_exact2d "
      "_upsample_nearest_exact2d.vec _upsample_nearest_exact3d _upsample_nearest_exact3d.vec",
      upsample<Mode::NearestExact>);
  table.add(
      "upsample_linear1d upsample_linear1d.vec upsample_bilinear2d upsample_bilinear2d.vec "
      "upsample_trilinear3d upsample_trilinear3d.vec",
      upsample<Mode::Linear>);
  table.add("upsample_bicubic2d upsample_bicubic2d.vec", upsample<Mode::Cubic>);
  table.add("_upsample_bilinear2d_aa _upsample_bilinear2d_aa.vec", upsample<Mode::SmoothLinear>);
  table.add("_upsample_bicubic2d_aa _upsample_bicubic2d_aa.vec", upsample<Mode::SmoothCubic>);
  table.add("grid_sampler_2d grid_sampler_3d", grid_sample);
}

}  // namespace vitrify::aten

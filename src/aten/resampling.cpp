// Resizing, one axis at a time, and sampling at coordinates that come from a tensor.

#include <array>
#include <cmath>
#include <numbers>

#include "aten/table.h"

namespace vitrify::aten {
namespace {

using std::optional;

enum class Mode : uint8_t {
  Nearest,
  NearestExact,
  Linear,
  Cubic,
  SmoothLinear,
  SmoothCubic,
  Lanczos
};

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

/// Along `axis`, output i is the sum over j of the input at `index[i, j]` times `shares[i, j]`.
Tensor weighted_sum(const Tensor& x, int axis, const Tensor& index, const Tensor& shares) {
  Shape laid = index.shape();
  laid.resize(x.rank() + 1 - axis, 1);
  return (x.take(axis, index) * shares.reshape(laid)).sum({axis + 1}).squeeze({axis + 1});
}

Tensor sinc(const Tensor& t) {
  const Tensor angle = t * std::numbers::pi;
  return where(equal(t, 0), 1, map(ElementOp::Sin, {angle}) / angle);
}

/// At a distance `t` that is within the filter's radius.
Tensor smoothing_filter(const Tensor& t, Mode mode) {
  constexpr double a = -0.5;
  if (mode == Mode::SmoothCubic) return where(t < 1, cubic_near(t, a), cubic_far(t, a));
  return mode == Mode::Lanczos ? sinc(t) * sinc(t / 3) : 1 - t;
}

/// Pillow's antialiasing: when shrinking, the filter is stretched to cover every input.
Tensor interpolate_smoothly(const Tensor& x, const Resize& resize, Mode mode) {
  if (resize.from == resize.to) return x;
  Graph& graph = x.graph();
  const int radius = mode == Mode::Lanczos ? 3 : 1 + (mode == Mode::SmoothCubic);
  const Tensor step = resize.step(graph, x.dtype());
  const Tensor stretch = maximum(step, 1);
  const Tensor centre = (step * (iota(graph, resize.to).to(x.dtype()) + 0.5)).unsqueeze(1);
  const Tensor first = maximum((centre - stretch * radius + 0.5).to(DType::I64), 0);
  const Tensor end = minimum((centre + stretch * radius + 0.5).to(DType::I64), resize.from);
  const Extent largest_step = ceil_div(resize.from, max(resize.to - 1, 1));
  const Tensor index = first + iota(graph, min(largest_step * (2 * radius) + 1, resize.from));

  const Tensor t = abs((index.to(x.dtype()) - centre + 0.5) / stretch);
  const Tensor weights = where((index < end) & (t < radius), smoothing_filter(t, mode), 0);
  const Tensor total = weights.sum({1});
  return weighted_sum(x, resize.axis, minimum(index, end - 1),
                      where(equal(total, 0), weights, weights / total));
}

/// How many outputs there are for each input, in float64.
Tensor density(Graph& graph, const Resize& resize) {
  if (resize.factor) return Operand(*resize.factor).to(graph, DType::F64);
  return Operand(resize.to).to(graph, DType::F64) / resize.from;
}

/// Each output is the mean of the inputs that it covers, but for slivers of them.
Tensor average_areas(const Tensor& x, const Resize& resize) {
  constexpr double sliver = 1e-3;
  Graph& graph = x.graph();
  const Tensor step = 1 / density(graph, resize);
  const Tensor start = (iota(graph, resize.to).to(DType::F64) * step).unsqueeze(1);
  const Tensor end = minimum(start + step, resize.from);
  const Extent most = min(ceil_div(resize.from, resize.to) + 1, resize.from);
  const Tensor index = floor(start) + iota(graph, most).to(DType::F64);
  const Tensor covered = minimum(index + 1, end) - maximum(index, start);
  const Tensor counts = covered > sliver;
  const Tensor read = where(counts, index, floor((start + end) / 2)).to(DType::I64);
  return weighted_sum(x, resize.axis, read,
                      where(counts, covered / (end - start), 0).to(x.dtype()));
}

/// Each output is the first input that it covers, mixed with the next if it covers some of that.
Tensor blend_areas(const Tensor& x, const Resize& resize) {
  Graph& graph = x.graph();
  const Tensor i = iota(graph, resize.to).to(DType::F64);
  const Tensor first = floor(i * (1 / density(graph, resize)));
  const Tensor excess = i + 1 - (first + 1) * density(graph, resize);
  const Tensor share = where(excess > 0, excess - floor(excess), 0).to(x.dtype());
  const auto input = [&](int offset) {
    return x.take(resize.axis, minimum(first.to(DType::I64) + offset, resize.from - 1));
  };
  const Tensor laid = share.along(resize.axis, x.rank());
  return input(0) * (1 - laid) + input(1) * laid;
}

/// OpenCV's `INTER_AREA`, which averages only if neither axis grows.
Tensor resize_areas(const Site& site, Wide x, Ignored /*size*/, optional<double> height_factor,
                    optional<double> width_factor) {
  support_only(is_float(x.dtype()), "eager interpolates bytes in fixed point");
  const Shape& shape = site.traced().shape;
  if (shape == x.shape()) return x;
  const Resize rows{2, x.size(2), shape.at(2), height_factor, false};
  const Resize columns{3, x.size(3), shape.at(3), width_factor, false};
  const auto grows = [](const Resize& r) {
    return r.factor ? *r.factor > 1 : provably_less_equal(r.from + 1, r.to);
  };
  const auto shrinks = [](const Resize& r) {
    return r.factor ? *r.factor <= 1 : provably_less_equal(r.to, r.from);
  };
  const Tensor averaged = average_areas(average_areas(x, columns), rows);
  if (shrinks(rows) && shrinks(columns)) return averaged;
  const Tensor blended = blend_areas(blend_areas(x, columns), rows);
  if (grows(rows) || grows(columns)) return blended;
  return where(maximum(density(site.graph, rows), density(site.graph, columns)) > 1, blended,
               averaged);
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
  table.add("_upsample_lanczos2d_aa _upsample_lanczos2d_aa.vec", upsample<Mode::Lanczos>);
  table.add("_upsample_inter_area2d", resize_areas);
  table.add("grid_sampler_2d grid_sampler_3d", grid_sample);
}

}  // namespace vitrify::aten

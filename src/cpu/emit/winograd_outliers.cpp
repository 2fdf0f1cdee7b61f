#include "cpu/emit/winograd_outliers.h"

#include <limits>

#include "codegen/arithmetic.h"
#include "cpu/emit/winograd_transforms.h"
#include "cpu/select/operations.h"

namespace vitrify::cpu {
namespace {

using codegen::Pointer;
using codegen::Value;
using codegen::Values;

/// A pixel that is smaller than its patch's mean by this factor has lost a decimal digit. Ordinary
/// activations have hardly any.
constexpr double most_unevenness = 12;

/// Rounding leaves less than this share of a filter in a tap that was zero.
constexpr double least_tap = 0x1p-20;

/// The 3 x 3 taps of one channel, from their transform: keeping them too would take a quarter more
/// memory.
Values recover_taps(const BodyEmitter& emitter, const Value& column, int lanes) {
  const ScheduledKernel& kernel = emitter.kernel();
  const WinogradForm& form = winograd_form(kernel.winograd());
  const Access& weights = kernel.operands[1];
  Values taps(9);
  transform(
      form, apply_taps_matrix, form.side(),
      [&](int y, int x) {
        BodyEmitter at = emitter.with(kernel.loop(role::position).variable,
                                      emitter.builder().index(y * form.side() + x));
        return at.builder().load(at.advance(at.buffer(weights), weights.offset) + column, lanes);
      },
      [&](int y, int x, const Value& tap) { taps[y * 3 + x] = tap; });
  Value total;
  for (const Value& tap : taps) total = total ? total + abs(tap) : abs(tap);
  for (Value& tap : taps) tap = select(abs(tap) < total * least_tap, 0.0, tap);
  return taps;
}

/// Lane i is the sum of the lanes of row i. There are as many rows as lanes.
Value sum_each(Values rows) {
  const int lanes = static_cast<int>(rows.size());
  for (int bit = 1; bit < lanes; bit *= 2) {
    std::vector<int> own;
    std::vector<int> partners;
    for (int lane = 0; lane < lanes; ++lane) {
      own.push_back((lane & bit) != 0 ? lanes + lane : lane);
      partners.push_back(own.back() ^ bit);
    }
    for (int i = 0; i < lanes; i += 2 * bit) {
      rows[i] = codegen::shuffle(rows[i], rows[i + bit], own) +
                codegen::shuffle(rows[i], rows[i + bit], partners);
    }
  }
  return rows[0];
}

/// Whether the least of each lane's pixels, together, are large enough. Then every pixel is, which
/// this tells without moving anything between lanes.
Value is_clearly_even(const WinogradForm& form, const Pointer& pixels) {
  Builder& builder = Builder::of(pixels);
  const int lanes = builder.target().loop_lanes();
  const int64_t width = builder.target().panel_width(DType::F32);
  const int count = form.patch * form.patch;
  Value total;
  Value least;
  for (int pixel = 0; pixel < count; ++pixel) {
    Value size;
    for (int64_t column = 0; column < width; column += lanes) {
      const Value part = abs(builder.load(pixels + pixel * width + column, lanes));
      size = size ? size + part : part;
    }
    total = total ? total + size : size;
    least = least ? codegen::min(least, size) : size;
  }
  const Value margin = mul_add(total, -1 / (most_unevenness * count), least);
  return fold_lanes(margin, [](const Value& a, const Value& b) { return a + b; }) >= 0;
}

/// Or one that is not finite.
Value has_small_pixel(const WinogradForm& form, const PatchResult& result) {
  auto& builder = static_cast<Builder&>(*result.pixels.builder);
  const int lanes = builder.target().loop_lanes();
  const int64_t width = builder.target().panel_width(DType::F32);
  const int count = form.patch * form.patch;
  const Value zeros = builder.constant(Scalar::real(DType::F32, 0), lanes);

  Values sizes;  // A lane for each pixel: the sum of its magnitudes.
  Value total;
  for (int first = 0; first < count; first += lanes) {
    Values rows(lanes, zeros);
    for (int lane = 0; lane < std::min(lanes, count - first); ++lane) {
      for (int64_t column = 0; column < width; column += lanes) {
        const Value part =
            abs(builder.load(result.pixels + (first + lane) * width + column, lanes));
        rows[lane] = column == 0 ? part : rows[lane] + part;
      }
    }
    sizes.push_back(sum_each(rows));
    total = total ? total + sizes.back() : sizes.back();
  }
  total = fold_lanes(total, [](const Value& a, const Value& b) { return a + b; });

  const Value least = total * (1 / (most_unevenness * count));
  const auto narrow = [](const Value& index) { return convert(index, DType::I32); };
  Value is_small;
  for (int first = 0; const Value& size : sizes) {
    const Value pixel = narrow(builder.iota(lanes)) + first;
    const Value is_within = (pixel < narrow(result.height * form.patch)) &
                            ((pixel & (form.patch - 1)) < narrow(result.width));
    const Value here = is_within & (size < least);
    is_small = is_small ? is_small | here : here;
    first += lanes;
  }
  return any(is_small) | ~(total <= std::numeric_limits<float>::max());
}

}  // namespace

Value is_spoilt(const WinogradForm& form, const PatchResult& result) {
  const Value is_in_doubt = ~is_clearly_even(form, result.pixels);
  return is_in_doubt.builder->branch(
      is_in_doubt, [&] { return Values{has_small_pixel(form, result)}; },
      [&] { return Values{is_in_doubt}; }, codegen::Odds::Rare)[0];
}

void convolve_directly(const BodyEmitter& emitter, const Value& columns, const Pointer& pixels) {
  Builder& builder = emitter.builder();
  const ScheduledKernel& kernel = emitter.kernel();
  const WinogradForm& form = winograd_form(kernel.winograd());
  const std::vector<ScheduledLoop> source = kernel.loops_with(role::source);
  const ScheduledLoop& channels = kernel.loop(Role::Depth);
  const int lanes = builder.target().loop_lanes();
  const int64_t width = builder.target().panel_width(DType::F32);
  const Value zero = builder.index(0);

  const auto add_channel = [&](const BodyEmitter& at, const Value& column, const Value& is_first) {
    const Values taps =
        kernel.keeps_taps() ? load_taps(at, column) : recover_taps(at, column, lanes);
    builder.loop(zero, builder.index(int64_t{form.patch} * form.patch), 1, [&](const Value& pixel) {
      const auto along = [&](int axis, const Value& offset) {
        return at.variable(source[axis].variable) + (form.doubles() ? (offset + 1) >> 1 : offset);
      };
      Value sum;
      for (int tap = 0; tap < 9; ++tap) {
        const Value element =
            at.with(source[1].variable, along(1, unsigned_div(pixel, form.patch) + tap / 3))
                .with(source[2].variable, along(2, (pixel & (form.patch - 1)) + tap % 3))
                .load(kernel.operands[0]);
        sum = sum ? mul_add(taps[tap], element, sum) : taps[tap] * element;
      }
      const Pointer place = pixels + pixel * width + column;
      builder.store(place, select(is_first, sum, builder.load(place, lanes) + sum));
    });
  };
  builder.loop(zero, columns, lanes, [&](const Value& column) {
    BodyEmitter inner = emitter;
    builder.loop(zero, inner.index(channels.extent), 1, [&](const Value& channel) {
      add_channel(inner.with(channels.variable, channel), column, equal(channel, 0));
    });
  });
}

}  // namespace vitrify::cpu

// Winograd convolution; cpu/select/winograd.h has the vocabulary.
//
// The transformed input is [position, patch, channel]. Either an earlier kernel has left it in the
// arena, or a task first transforms its own block of patches into scratch memory. Then:
//
//   for each panel
//     for each chunk of the channels: there is one, unless the kernel keeps the taps
//       if it does, transform the chunk's weights into scratch memory
//       for each position, and each tile of patches
//         run the register tile over the channels, and leave the sums in scratch memory
//     for each patch and each vector of filters
//       transform the sums of all positions into pixels
//       if an outlier has spoilt some, convolve the patch directly
//       run the body on each pixel, and store

#include "cpu/select/winograd.h"
#include "codegen/arithmetic.h"
#include "cpu/emit/templates.h"
#include "cpu/emit/tiling.h"
#include "cpu/emit/winograd_outliers.h"
#include "cpu/emit/winograd_transforms.h"

namespace vitrify::cpu {
namespace {

using codegen::Pointer;
using codegen::Value;
using codegen::Values;

/// Where a patch lies.
struct Corner {
  Value image;
  Value y;
  Value x;
};

/// `loops` run over the images, rows and columns of the padded input, or of the result.
Corner corner_of(BodyEmitter& emitter, const std::vector<ScheduledLoop>& loops,
                 const Value& number) {
  const WinogradForm& form = winograd_form(emitter.kernel().winograd());
  const bool is_source = loops[0].role == role::source;
  const int patch = is_source ? form.step : form.patch;
  const int margin = is_source ? 2 : 0;
  const Value down = emitter.index(ceil_div(loops[1].extent - margin, patch));
  const Value across = emitter.index(ceil_div(loops[2].extent - margin, patch));
  const Value line = unsigned_div(number, across);
  const Value image = unsigned_div(line, down);
  return {image, (line - image * down) * patch, (number - line * across) * patch};
}

/// An emitter at the first pixel of a patch's input.
BodyEmitter at_source(BodyEmitter emitter, const Value& number) {
  const std::vector<ScheduledLoop> source = emitter.kernel().loops_with(role::source);
  const Corner corner = corner_of(emitter, source, number);
  return emitter.with(source[0].variable, corner.image)
      .with(source[1].variable, corner.y)
      .with(source[2].variable, corner.x);
}

/// Asks for the pixels that the patch to the right adds.
void prefetch_next_patch(BodyEmitter& emitter, const std::vector<ScheduledLoop>& source) {
  const WinogradForm& form = winograd_form(emitter.kernel().winograd());
  const Access& images = emitter.kernel().operands[0];
  for (int y = 0; y < form.reach(); ++y) {
    for (int x = form.reach(); x < form.reach() + form.step; ++x) {
      const Shift pixel{{source[1].variable, y}, {source[2].variable, x}};
      emitter.builder().prefetch(emitter.advance(emitter.buffer(images), images.offset, pixel), 2);
    }
  }
}

/// Transforms `patches` of the first operand. Patch 0 of position 0 belongs at `to`.
void transform_input(BodyEmitter& emitter, const Interval& patches, const Pointer& to,
                     const Extent& stride) {
  Builder& builder = emitter.builder();
  const ScheduledKernel& kernel = emitter.kernel();
  const WinogradForm& form = winograd_form(kernel.winograd());
  const std::vector<ScheduledLoop> source = kernel.loops_with(role::source);
  ScheduledLoop channels = kernel.loop(Role::Depth);
  channels.vectorized = true;
  channels.unroll = 1;
  const Interval all{builder.index(0), emitter.index(channels.extent)};

  builder.loop(patches.begin, patches.end, 1, [&](const Value& number) {
    BodyEmitter patch = at_source(emitter, number);
    const Pointer row = to + number * all.end;
    iterate(patch, channels, all, builder.target().loop_lanes(), {},
            [&](BodyEmitter& inner, const std::vector<Shift>& /*one*/, const Values& none) {
              const auto read = [&](int y, int x) {
                const Shift pixel{{source[1].variable, y}, {source[2].variable, x}};
                return splat(inner.load(kernel.operands[0], pixel), inner.lanes());
              };
              prefetch_next_patch(inner, source);
              const Pointer first = row + inner.variable(channels.variable);
              transform(form, apply_input_matrix, form.reach(), read,
                        [&](int y, int x, const Value& value) {
                          builder.store(inner.advance(first, stride * (y * form.side() + x)), value,
                                        inner.active());
                        });
              return none;
            });
  });
}

class WinogradEmitter {
 public:
  explicit WinogradEmitter(BodyEmitter& emitter)
      : builder_(emitter.builder()),
        kernel_(emitter.kernel()),
        form_(winograd_form(kernel_.winograd())),
        width_(builder_.target().panel_width(DType::F32)),
        tiles_(kernel_.loop(role::tiles)),
        panels_(kernel_.loop(role::panels)),
        depth_(kernel_.loop(Role::Depth)),
        patches_(kernel_.loop(role::patch)),
        intervals_(task_intervals(emitter)),
        block_(intervals_.at(tiles_.variable)),
        patches_in_hand_{deal_rows(emitter, patches_, block_.begin).begin,
                         deal_rows(emitter, patches_, block_.end).begin},
        block_patches_(tiles_.chunk * kernel_.tile.heights.front()),
        transforms_input_(kernel_.operands.size() == 2),
        input_stride_(position_stride((transforms_input_ ? block_patches_ : patches_.extent) *
                                      depth_.extent)),
        sums_stride_(position_stride(block_patches_ * width_).constant_term()),
        weights_stride_(position_stride(depth_.chunk * width_).constant_term()) {}

  void run(BodyEmitter& emitter) {
    if (transforms_input_) {
      input_ = builder_.scratch(DType::F32, sums_bytes() + weights_bytes()) +
               patches_in_hand_.begin * -emitter.index(depth_.extent);
      transform_input(emitter, patches_in_hand_, input_, input_stride_);
    } else {
      input_ = emitter.advance(emitter.buffer(kernel_.operands[2]), kernel_.operands[2].offset);
    }
    const Interval& panels = intervals_.at(panels_.variable);
    const ScheduledLoop& positions = kernel_.loop(role::position);
    builder_.loop(panels.begin, panels.end, 1, [&](const Value& panel) {
      BodyEmitter inner = emitter.with(panels_.variable, panel);
      for_each_chunk(
          inner, depth_, {}, [&](BodyEmitter& chunk, const Interval& channels, const Values& none) {
            if (kernel_.keeps_taps()) transform_weights(chunk, channels);
            builder_.loop(builder_.index(0), chunk.index(positions.extent), 1,
                          [&](const Value& position) {
                            multiply_position(chunk.with(positions.variable, position), channels);
                          });
            return none;
          });
      finish(inner);
    });
  }

  Extent scratch_bytes() const {
    return sums_bytes() + weights_bytes() +
           (transforms_input_ ? input_stride_ * form_.positions() * 4 : 0);
  }

 private:
  int64_t sums_bytes() const { return sums_stride_ * form_.positions() * 4; }
  int64_t weights_bytes() const {
    return kernel_.keeps_taps() ? weights_stride_ * form_.positions() * 4 : 0;
  }

  Value width_of(const BodyEmitter& emitter) const {
    return sums_width(emitter, emitter.variable(panels_.variable), DType::F32);
  }

  /// The sums of position 0 for one tile.
  Pointer sums_of(const BodyEmitter& emitter, const Value& tile) const {
    return builder_.scratch(DType::F32, 0) +
           (tile - block_.begin) * kernel_.tile.heights.front() * width_of(emitter);
  }

  /// Where channel 0 of position 0 would lie, among the transformed weights of `channels`.
  Pointer transformed_weights(const Interval& channels) const {
    return builder_.scratch(DType::F32, sums_bytes()) + channels.begin * -width_;
  }

  void transform_weights(const BodyEmitter& emitter, const Interval& channels) const {
    const Value columns = width_of(emitter);
    builder_.loop(channels.begin, channels.end, 1, [&](const Value& channel) {
      builder_.loop(
          builder_.index(0), columns, builder_.target().loop_lanes(), [&](const Value& column) {
            const Values taps = load_taps(emitter.with(depth_.variable, channel), column);
            const Pointer first = transformed_weights(channels) + (channel * width_ + column);
            transform(
                form_, apply_filter_matrix, 3, [&](int y, int x) { return taps[y * 3 + x]; },
                [&](int y, int x, const Value& value) {
                  builder_.store(first + (y * form_.side() + x) * weights_stride_, value);
                });
          });
    });
  }

  /// The weights that follow those in hand are fetched meanwhile, a share in each `turn` of a tile.
  Prefetch share_of_next_weights(BodyEmitter& emitter, const Interval& channels, const Value& tile,
                                 const Value& turn) const {
    const Access& weights = kernel_.operands[1];
    const bool keeps_taps = kernel_.keeps_taps();
    const int64_t elements = width_ * (keeps_taps ? 9 : 1);
    const int64_t shares = tiles_.chunk * (keeps_taps ? form_.positions() : 1);
    const Value share = unsigned_div((channels.end - channels.begin) * elements, shares);
    const Pointer start =
        emitter.advance(emitter.buffer(weights), weights.offset.substitute(depth_.variable, 0));
    return {start + (channels.end * elements + share * (keeps_taps ? turn : tile - block_.begin)),
            static_cast<double>(elements) / static_cast<double>(shares)};
  }

  void multiply_position(BodyEmitter emitter, const Interval& channels) const {
    const Value position = emitter.variable(kernel_.loop(role::position).variable);
    const Value row_length = emitter.index(depth_.extent);
    const Access& weights = kernel_.operands[1];
    const Pointer current = kernel_.keeps_taps()
                                ? transformed_weights(channels) + position * weights_stride_
                                : emitter.advance(emitter.buffer(weights),
                                                  weights.offset.substitute(depth_.variable, 0));
    const Pointer rows = input_ + position * emitter.index(input_stride_);

    builder_.loop(block_.begin, block_.end, 1, [&](const Value& tile) {
      BodyEmitter inner = emitter;
      const Value turn = position * tiles_.chunk + (tile - block_.begin);
      builder_.when(equal(channels.end, row_length), [&] { prefetch_results(inner, turn); });
      const Interval patches = deal_rows(inner, patches_, tile);
      const Pointer next_rows =
          select(tile + 1 < block_.end, rows + patches.end * row_length,
                 rows + emitter.index(input_stride_) + patches_in_hand_.begin * row_length);
      const Value panel = inner.variable(panels_.variable);
      at_shape(inner, panel, patches, [&](BodyEmitter& branch, const TileShape& shape) {
        Microkernel work{
            {},           depth_.index(), {{current, depth_.index() * width_}},
            {&depth_, 1}, channels,       {share_of_next_weights(branch, channels, tile, turn)}};
        for (int i = 0; i < shape.height; ++i) {
          work.rows.push_back(rows + codegen::min(patches.begin + i, patches.end - 1) * row_length);
          if (depth_.chunk == 0) continue;
          Pointer piece = next_rows + (row_length * i + channels.begin);
          piece.read_only = true;
          prefetch_lines(piece, depth_.chunk);
        }
        if (depth_.chunk == 0)
          work.prefetches.push_back({next_rows, static_cast<double>(shape.height)});
        multiply_in_memory(branch, work, shape, sums_of(branch, tile) + position * sums_stride_,
                           channels.begin > 0);
      });
    });
  }

  /// Each of a panel's tiles, by its `turn`, asks for one line of one patch's results.
  void prefetch_results(BodyEmitter emitter, const Value& turn) const {
    const Value number = patches_in_hand_.begin + unsigned_div(turn, form_.patch);
    builder_.when(number < patches_in_hand_.end, [&] {
      const std::vector<ScheduledLoop> result = kernel_.loops_with(Role::Row);
      const Corner corner = corner_of(emitter, result, number);
      const BodyEmitter line = emitter.with(result[0].variable, corner.image)
                                   .with(result[1].variable, corner.y + (turn & (form_.patch - 1)))
                                   .with(result[2].variable, corner.x);
      for (int x = 0; x < form_.patch; ++x) {
        prefetch_epilogue(line, emitter.variable(panels_.variable), DType::F32,
                          {{result[2].variable, x}});
      }
    });
  }

  void finish(BodyEmitter& emitter) const {
    const std::vector<ScheduledLoop> result = kernel_.loops_with(Role::Row);
    const int lanes = builder_.target().loop_lanes();
    const int64_t elements = width_ * form_.patch * form_.patch;
    const Pointer pixels = builder_.local(DType::F32, elements);
    // A narrow panel leaves some columns unwritten, which the test for outliers reads.
    builder_.loop(builder_.index(0), builder_.index(elements), lanes, [&](const Value& element) {
      builder_.store(pixels + element, builder_.constant(Scalar::real(DType::F32, 0), lanes));
    });
    const auto finish_patch = [&](const Value& number, const Pointer& own_sums) {
      BodyEmitter patch = emitter;
      const Corner corner = corner_of(patch, result, number);
      builder_.loop(builder_.index(0), width_of(patch), lanes, [&](const Value& column) {
        const Pointer sums = own_sums + column;
        transform(
            form_, apply_output_matrix, form_.side(),
            [&](int y, int x) {
              return builder_.load(sums + (y * form_.side() + x) * sums_stride_, lanes);
            },
            [&](int y, int x, const Value& value) {
              builder_.store(pixels + column + (y * form_.patch + x) * width_, value);
            });
      });
      const PatchResult computed{pixels, side_of(patch, corner.y, result[1]),
                                 side_of(patch, corner.x, result[2])};
      builder_.when(
          is_spoilt(form_, computed),
          [&] { convolve_directly(at_source(patch, number), width_of(patch), pixels); },
          codegen::Odds::Rare);
      store_patch(patch.with(result[0].variable, corner.image), result, corner, computed);
    };
    builder_.loop(block_.begin, block_.end, 1, [&](const Value& tile) {
      BodyEmitter inner = emitter;
      const Interval patches = deal_rows(inner, patches_, tile);
      builder_.loop(patches.begin, patches.end, 1, [&](const Value& number) {
        finish_patch(number, sums_of(inner, tile) + (number - patches.begin) * width_of(inner));
      });
    });
  }

  /// How many of a patch's pixels along `loop`, from `first`, lie within the result.
  Value side_of(BodyEmitter& emitter, const Value& first, const ScheduledLoop& loop) const {
    const Value whole = builder_.index(form_.patch);
    return divide_exactly(loop.extent, form_.patch)
               ? whole
               : codegen::min(whole, emitter.index(loop.extent) - first);
  }

  void store_patch(const BodyEmitter& emitter, const std::vector<ScheduledLoop>& result,
                   const Corner& corner, const PatchResult& computed) const {
    finish_panel(emitter, emitter.variable(panels_.variable), DType::F32,
                 [&](BodyEmitter& strip, const FinishRow& finish_row) {
                   builder_.loop(builder_.index(0), computed.height, 1, [&](const Value& y) {
                     const BodyEmitter line = strip.with(result[1].variable, corner.y + y);
                     builder_.loop(builder_.index(0), computed.width, 1, [&](const Value& x) {
                       finish_row(line.with(result[2].variable, corner.x + x),
                                  computed.pixels + (y * form_.patch + x) * width_);
                     });
                   });
                 });
  }

  Builder& builder_;
  const ScheduledKernel& kernel_;
  const WinogradForm& form_;
  int64_t width_;
  const ScheduledLoop& tiles_;
  const ScheduledLoop& panels_;
  const ScheduledLoop& depth_;
  const ScheduledLoop& patches_;
  std::map<int, Interval> intervals_;
  Interval block_;
  Interval patches_in_hand_;
  int64_t block_patches_;
  bool transforms_input_;
  Extent input_stride_;
  int64_t sums_stride_;
  int64_t weights_stride_;
  Pointer input_;
};

}  // namespace

Extent emit_winograd_input(BodyEmitter& emitter) {
  const ScheduledKernel& kernel = emitter.kernel();
  const ScheduledLoop& patches = kernel.loop(role::patch);
  transform_input(emitter, task_intervals(emitter).at(patches.variable),
                  emitter.buffer(kernel.stores[0].access),
                  position_stride(patches.extent * kernel.loop(Role::Depth).extent));
  return 0;
}

Extent emit_winograd(BodyEmitter& emitter) {
  WinogradEmitter winograd(emitter);
  winograd.run(emitter);
  return winograd.scratch_bytes();
}

}  // namespace vitrify::cpu

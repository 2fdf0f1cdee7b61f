#include "cpu/emit/microkernel.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <ranges>

#include "base/error.h"
#include "codegen/arithmetic.h"
#include "cpu/emit/amx.h"
#include "cpu/emit/dot.h"

namespace vitrify::cpu {
namespace {

using codegen::Pointer;
using codegen::Value;
using codegen::Values;

/// Sums in flight that keep two multiply-add units busy. Half will do beside a longer decoder.
constexpr size_t busy_sums = 8;
/// With more multiplications than this, a loop crowds the processor's cache of instructions, and
/// LLVM spills the sums of a dot product. A longer step is taken a few slices at a time.
constexpr size_t most_unrolled_products = 96;
constexpr int unrolled_slices = 4;

/// A row's elements in one slice of the current step: a number, or a word of them.
Value load_left(BodyEmitter& emitter, const Microkernel& tile, const Pointer& row, int slice,
                const Shift& shift) {
  Pointer step = emitter.advance(row, tile.row_step, shift);
  if (tile.panel.packing.dot) step.dtype = DType::I32;
  return splat(emitter.builder().load(step + slice),
               emitter.builder().target().tile_lanes(step.dtype));
}

void multiply_slice(BodyEmitter& emitter, const Microkernel& tile, int slice, const Shift& shift,
                    std::span<Value> sums) {
  const std::optional<DType> dot = tile.panel.packing.dot;
  const Values weights = read_slice(emitter, tile.panel, sums.front().dtype, slice, shift,
                                    sums.size() / tile.rows.size());
  auto sum = sums.begin();
  for (const Pointer& row : tile.rows) {
    const Value element = load_left(emitter, tile, row, slice, shift);
    for (const Value& weight : weights) {
      *sum = dot ? cpu::dot(*dot, element, weight, *sum) : mul_add(element, weight, *sum);
      ++sum;
    }
  }
}

/// Two slices, for half of the columns. `sums` are blocks, of which the odd rows are the other
/// half.
void multiply_block_slice(BodyEmitter& emitter, const Microkernel& tile, int slice,
                          const Shift& shift, std::span<Value> sums) {
  const size_t vectors = sums.size() / tile.rows.size();
  const Values weights = read_slice(emitter, tile.panel, DType::I32, slice, shift, vectors);
  const auto words = [&](size_t row) {
    Pointer step = emitter.advance(tile.rows[row], tile.row_step, shift);
    step.dtype = DType::I32;
    return emitter.builder().load(step + (slice & ~1), 2);
  };
  for (size_t row = 0; row < tile.rows.size(); row += 2) {
    const Value left = codegen::shuffle(words(row), words(row + 1), std::array{0, 1, 2, 3});
    for (size_t v = 0; v < vectors; ++v) {
      Value& sum = sums[(row + slice % 2) * vectors + v];
      sum = multiply_blocks(tile.panel.packing.dot.value(), left, weights[v], sum);
    }
  }
}

/// Two slices by Winograd's inner product.
void multiply_crossed(BodyEmitter& emitter, const Microkernel& tile, int slice, const Shift& shift,
                      std::span<Value> sums) {
  const auto add = [](const Value& a, const Value& b) {
    return reinterpret(reinterpret(a, DType::I16) + reinterpret(b, DType::I16), DType::I32);
  };
  const int partner = slice + Packing::crossing;
  const size_t vectors = sums.size() / tile.rows.size();
  const Values near = read_slice(emitter, tile.panel, DType::I32, slice, shift, vectors);
  const Values far = read_slice(emitter, tile.panel, DType::I32, partner, shift, vectors);
  auto sum = sums.begin();
  for (const Pointer& row : tile.rows) {
    const Value first = load_left(emitter, tile, row, slice, shift);
    const Value second = load_left(emitter, tile, row, partner, shift);
    for (size_t v = 0; v < vectors; ++v, ++sum) {
      *sum = dot(DType::I16, add(first, far[v]), add(second, near[v]), *sum);
    }
    emitter.builder().keep_order();
  }
}

/// Whole steps, whose products are summed in int16 and then widened.
void multiply_pairs(BodyEmitter& emitter, const Microkernel& tile, const std::vector<Shift>& steps,
                    std::span<Value> sums) {
  Builder& builder = emitter.builder();
  const Packing& packing = tile.panel.packing;
  expect(std::ssize(steps) * packing.slices() <= packing.slices_in_int16(),
         "a trip's sums fit in int16");
  Values narrow(sums.size());
  for (const Shift& shift : steps) {
    for (int slice = 0; slice < packing.slices(); ++slice) {
      const Values weights =
          read_slice(emitter, tile.panel, DType::I32, slice, shift, sums.size() / tile.rows.size());
      auto sum = narrow.begin();
      for (const Pointer& row : tile.rows) {
        const Value element = load_left(emitter, tile, row, slice, shift);
        for (const Value& weight : weights) {
          const Value pairs = dot_of_pairs(element, weight);
          *sum = *sum ? *sum + pairs : pairs;
          ++sum;
        }
      }
      builder.keep_order();
    }
  }
  const Value ones = builder.constant(Scalar::integer(DType::I32, 0x10001), sums[0].lanes);
  for (size_t i = 0; i < sums.size(); ++i) {
    sums[i] = dot(DType::I16, reinterpret(narrow[i], DType::I32), ones, sums[i]);
  }
}

/// Runs the first `slices` of each step. `sums` may be several sets of `set` vectors, which take
/// the slices in turn.
void run_slices(BodyEmitter& emitter, const Microkernel& tile, const std::vector<Shift>& steps,
                int slices, std::span<Value> sums, size_t set) {
  const Packing& packing = tile.panel.packing;
  size_t turn = 0;
  for (const Shift& shift : steps) {
    for (int slice = 0; slice < slices; ++slice) {
      if (packing.is_crossed() && slice / Packing::crossing % 2 == 1) continue;
      const auto run = packing.is_crossed()           ? multiply_crossed
                       : packing.unit == Unit::Blocks ? multiply_block_slice
                                                      : multiply_slice;
      run(emitter, tile, slice, shift, sums.subspan(turn++ * set % sums.size(), set));
      emitter.builder().keep_order();
    }
  }
}

/// Slices that are decoded already are all alike, so a long step of them is a loop.
void run_steps(BodyEmitter& emitter, const Microkernel& tile, const std::vector<Shift>& steps,
               std::span<Value> sums, size_t set) {
  Builder& builder = emitter.builder();
  const Packing& packing = tile.panel.packing;
  if (builder.target().sums_pairs(packing.dot)) return multiply_pairs(emitter, tile, steps, sums);
  const int most = packing.is_crossed() ? 2 * Packing::crossing : unrolled_slices;
  if (!tile.panel.is_decoded || packing.slices() * set <= most_unrolled_products ||
      packing.slices() % most != 0) {
    return run_slices(emitter, tile, steps, packing.slices(), sums, set);
  }
  const auto trip = [&](const Value& first, Values now) {
    Microkernel part = tile;
    for (Pointer& row : part.rows) row = row + first * packing.slice_depth();
    part.panel.rows.start = part.panel.rows.start + first * tile.panel.width(sums[0].dtype);
    BodyEmitter inner = emitter;
    run_slices(inner, part, steps, most, now, set);
    return now;
  };
  const Values start(sums.begin(), sums.end());
  std::ranges::copy(
      builder.loop(builder.index(0), builder.index(packing.slices()), most, start, trip),
      sums.begin());
}

/// Asks for what `steps` steps should cover, and moves `position` past it.
void prefetch_for(Builder& builder, const Prefetch& prefetch, size_t steps, Value& position) {
  const auto elements =
      static_cast<int64_t>(std::ceil(prefetch.elements_per_step * static_cast<double>(steps)));
  const int64_t line = cache_line_bytes / size_in_bytes(prefetch.from.dtype);
  for (int64_t ahead = 0; ahead < elements; ahead += line) {
    builder.prefetch(prefetch.from + position + ahead, 2);
  }
  position = position + elements;
}

/// Runs the depth's loops from `level` on, and `innermost` within the last.
Values run_depth(BodyEmitter& emitter, const Microkernel& tile, size_t level, const Values& carried,
                 const Trip& innermost) {
  const ScheduledLoop& loop = tile.depth[level];
  const Interval interval = level == 0
                                ? tile.outer_depth
                                : Interval{emitter.builder().index(0), emitter.index(loop.extent)};
  if (level + 1 == tile.depth.size())
    return iterate(emitter, loop, interval, 1, carried, innermost);
  return iterate(emitter, loop, interval, 1, carried,
                 [&](BodyEmitter& inner, const std::vector<Shift>& /*one*/, const Values& now) {
                   return run_depth(inner, tile, level + 1, now, innermost);
                 });
}

/// Trades the second half of each row's vector for the first of the next row's. That makes blocks
/// of two by two of them, or rows of such blocks.
Values trade_halves(Values sums, size_t vectors) {
  for (size_t i = 0; i < sums.size(); ++i) {
    if (i / vectors % 2 == 1) continue;
    const Value upper = sums[i];
    sums[i] = codegen::shuffle(upper, sums[i + vectors], std::array{0, 1, 4, 5});
    sums[i + vectors] = codegen::shuffle(upper, sums[i + vectors], std::array{2, 3, 6, 7});
  }
  return sums;
}

Values multiply_in_blocks(BodyEmitter& emitter, Microkernel tile, const Values& sums) {
  const size_t vectors = sums.size() / tile.rows.size();
  if (tile.rows.size() % 2 == 1) tile.rows.push_back(tile.rows.back());
  Values blocks = sums;
  blocks.resize(tile.rows.size() * vectors, sums.back());
  blocks = for_each_trip(emitter, tile, trade_halves(blocks, vectors),
                         [&](BodyEmitter& inner, const std::vector<Shift>& steps, Values now) {
                           run_steps(inner, tile, steps, now, now.size());
                           return now;
                         });
  blocks = trade_halves(blocks, vectors);
  blocks.resize(sums.size());
  return blocks;
}

}  // namespace

Values for_each_trip(BodyEmitter& emitter, const Microkernel& tile, Values carried,
                     const Trip& trip) {
  Builder& builder = emitter.builder();
  const size_t count = carried.size();
  // The last of the carried values are how far each prefetch has come.
  carried.resize(count + tile.prefetches.size(), builder.index(0));
  carried =
      run_depth(emitter, tile, 0, carried,
                [&](BodyEmitter& inner, const std::vector<Shift>& steps, Values now) {
                  auto position = now.rbegin();
                  for (const Prefetch& prefetch : tile.prefetches)
                    prefetch_for(builder, prefetch, steps.size(), *position++);
                  const std::span own = std::span(now).first(count);
                  std::ranges::copy(trip(inner, steps, {own.begin(), own.end()}), own.begin());
                  return now;
                });
  carried.resize(count);
  return carried;
}

Values multiply(BodyEmitter& emitter, const Microkernel& tile, const Values& sums) {
  Builder& builder = emitter.builder();
  const Packing& packing = tile.panel.packing;
  expect(packing.unit != Unit::Tiles, "AMX's sums are not in vector registers");
  if (packing.unit == Unit::Blocks) return multiply_in_blocks(emitter, tile, sums);
  // Narrow weights arrive faster than a short tile's few chains of additions could take them.
  const bool is_narrow = packing != Packing() || tile.panel.rows.start.dtype != sums[0].dtype;
  const size_t busy = packing.slices() > 2 ? busy_sums / 2 : busy_sums;
  const bool adds_apart = packing.is_crossed() || builder.target().sums_pairs(packing.dot);
  const size_t sets = is_narrow && !adds_apart ? std::max<size_t>(busy / sums.size(), 1) : 1;
  Values carried = sums;
  carried.resize(sets * sums.size(),
                 builder.constant(Scalar::integer(sums[0].dtype, 0), sums[0].lanes));
  carried = for_each_trip(emitter, tile, carried,
                          [&](BodyEmitter& inner, const std::vector<Shift>& steps, Values now) {
                            run_steps(inner, tile, steps, now, sums.size());
                            return now;
                          });
  for (size_t i = sums.size(); i < carried.size(); ++i) {
    carried[i % sums.size()] = carried[i % sums.size()] + carried[i];
  }
  carried.resize(sums.size());
  return carried;
}

void multiply_in_memory(BodyEmitter& emitter, const Microkernel& tile, const TileShape& shape,
                        const Pointer& sums, const Value& resumes) {
  if (tile.panel.packing.unit == Unit::Tiles) {
    return amx::multiply(emitter, tile, shape, sums, resumes);
  }
  const Values start = emitter.builder().branch(
      resumes, [&] { return load_sums(sums, shape.size()); },
      [&] { return zero_sums(emitter.builder(), sums.dtype, shape.size()); });
  store_sums(sums, multiply(emitter, tile, start));
}

void multiply_by_rows(BodyEmitter& emitter, const Microkernel& tile, const TileShape& shape,
                      DType dtype, const TakeRow& take) {
  Builder& builder = emitter.builder();
  if (tile.panel.packing.unit != Unit::Tiles) {
    const Values sums = multiply(emitter, tile, zero_sums(builder, dtype, shape.size()));
    for (int64_t row = 0; row < shape.height; ++row) {
      const auto first = sums.begin() + row * shape.vectors;
      take(builder.index(row), {first, first + shape.vectors});
    }
    return;
  }
  const int64_t width = int64_t{shape.vectors} * builder.target().tile_lanes(dtype);
  const Pointer sums = builder.local(dtype, shape.height * width);
  amx::multiply(emitter, tile, shape, sums, builder.constant(Scalar::integer(DType::Bool, 0)));
  builder.loop(builder.index(0), builder.index(shape.height), 1,
               [&](const Value& row) { take(row, load_sums(sums + row * width, shape.vectors)); });
}

Stream lay_out_steps(BodyEmitter& emitter, const Microkernel& tile, const Pointer& to,
                     int64_t step_elements) {
  Extent step = 0;
  Extent inner = step_elements;
  for (const ScheduledLoop& loop : std::views::reverse(tile.depth)) {
    step += loop.index() * inner;
    if (&loop != &tile.depth.front()) inner *= loop.extent;
  }
  return {to + -(tile.outer_depth.begin * emitter.index(inner)), step};
}

Panel decode_panel(BodyEmitter& emitter, const Microkernel& tile, DType dtype, const Pointer& to) {
  const Packing& packing = tile.panel.packing;
  const int64_t width = tile.panel.width(dtype);
  const int vectors = emitter.builder().target().isa.tile_vectors;
  const Stream copy = lay_out_steps(emitter, tile, to, width * packing.slices());
  run_depth(emitter, tile, 0, {},
            [&](BodyEmitter& now, const std::vector<Shift>& steps, const Values& none) {
              for (const Shift& shift : steps) {
                for (int slice = 0; slice < packing.slices(); ++slice) {
                  store_sums(now.advance(copy.start, copy.step + slice * width, shift),
                             read_slice(now, tile.panel, dtype, slice, shift, vectors));
                }
              }
              return none;
            });
  return {copy, packing, {}, /*is_decoded=*/true};
}

Values zero_sums(Builder& builder, DType dtype, int vectors) {
  const Target& target = builder.target();
  const Value zero = builder.constant(Scalar::integer(dtype, 0), target.tile_lanes(dtype));
  Values sums(vectors, zero);
  return sums;
}

Values load_sums(const Pointer& from, int vectors) {
  const int lanes = Builder::of(from).target().tile_lanes(from.dtype);
  Values sums;
  for (int64_t i = 0; i < vectors; ++i) {
    sums.push_back(from.builder->load(from + i * lanes, lanes));
  }
  return sums;
}

void store_sums(const Pointer& to, const Values& sums) {
  for (int64_t i = 0; i < std::ssize(sums); ++i) to.builder->store(to + i * sums[i].lanes, sums[i]);
}

}  // namespace vitrify::cpu

#include "cpu/emit/microkernel.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/error.h"
#include "codegen/arithmetic.h"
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
      const auto run = packing.is_crossed() ? multiply_crossed : multiply_slice;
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
    part.panel.rows.start =
        part.panel.rows.start + first * builder.target().panel_width(sums[0].dtype);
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

Value is_last_panel(BodyEmitter emitter, const Value& panel) {
  return equal(panel + 1, emitter.index(emitter.kernel().loop(role::panels).extent));
}

}  // namespace

Values multiply(BodyEmitter& emitter, const Microkernel& tile, const Values& sums) {
  Builder& builder = emitter.builder();
  // Narrow weights arrive faster than a short tile's few chains of additions could take them.
  const Packing& packing = tile.panel.packing;
  const bool is_narrow = packing != Packing() || tile.panel.rows.start.dtype != sums[0].dtype;
  const size_t busy = packing.slices() > 2 ? busy_sums / 2 : busy_sums;
  const bool adds_apart = packing.is_crossed() || builder.target().sums_pairs(packing.dot);
  const size_t sets = is_narrow && !adds_apart ? std::max<size_t>(busy / sums.size(), 1) : 1;
  const size_t count = sets * sums.size();
  Values carried = sums;
  carried.resize(count, builder.constant(Scalar::integer(sums[0].dtype, 0), sums[0].lanes));
  // The last of the carried values are how far each prefetch has come.
  carried.resize(count + tile.prefetches.size(), builder.index(0));
  carried = run_depth(emitter, tile, 0, carried,
                      [&](BodyEmitter& inner, const std::vector<Shift>& steps, Values now) {
                        auto position = now.rbegin();
                        for (const Prefetch& prefetch : tile.prefetches)
                          prefetch_for(builder, prefetch, steps.size(), *position++);
                        run_steps(inner, tile, steps, std::span(now).first(count), sums.size());
                        return now;
                      });
  for (size_t i = sums.size(); i < count; ++i) {
    carried[i % sums.size()] = carried[i % sums.size()] + carried[i];
  }
  carried.resize(sums.size());
  return carried;
}

Panel decode_panel(BodyEmitter& emitter, const Microkernel& tile, DType dtype, const Pointer& to) {
  const Packing& packing = tile.panel.packing;
  const int64_t width = emitter.builder().target().panel_width(dtype);
  const int vectors = emitter.builder().target().isa.tile_vectors;
  Extent step = 0;
  Extent inner = width * packing.slices();
  for (const ScheduledLoop& loop : std::views::reverse(tile.depth)) {
    step += loop.index() * inner;
    if (&loop != &tile.depth.front()) inner *= loop.extent;
  }
  const Stream copy{to + -(tile.outer_depth.begin * emitter.index(inner)), step};
  run_depth(emitter, tile, 0, {},
            [&](BodyEmitter& now, const std::vector<Shift>& steps, const Values& none) {
              for (const Shift& shift : steps) {
                for (int slice = 0; slice < packing.slices(); ++slice) {
                  store_sums(now.advance(copy.start, step + slice * width, shift),
                             read_slice(now, tile.panel, dtype, slice, shift, vectors));
                }
              }
              return none;
            });
  return {copy, packing, {}, /*is_decoded=*/true};
}

std::vector<Pointer> row_addresses(const BodyEmitter& emitter, const Access& matrix,
                                   const Extent& step, const ScheduledLoop& rows,
                                   const Value& first, const Value& last, int height) {
  std::vector<Pointer> addresses;
  for (int i = 0; i < height; ++i) {
    BodyEmitter row = emitter.with(rows.variable, i == 0 ? first : codegen::min(first + i, last));
    addresses.push_back(row.advance(row.buffer(matrix), matrix.offset - step));
  }
  return addresses;
}

Interval deal_rows(BodyEmitter& emitter, const ScheduledLoop& rows, const Value& tile) {
  const Value count = emitter.index(emitter.kernel().loop(role::tiles).extent);
  const Value total = emitter.index(rows.extent);
  const Value least = unsigned_div(total, count);
  const Value taller = total - least * count;
  const auto start = [&](const Value& number) {
    return number * least + codegen::min(number, taller);
  };
  return {start(tile), start(tile + 1)};
}

void at_width(const BodyEmitter& emitter, const Value& panel,
              const std::function<void(BodyEmitter&, const TileShape&)>& body) {
  const Isa& isa = emitter.builder().target().isa;
  const int last_vectors = emitter.kernel().tile.last_vectors;
  const auto run = [&](bool is_cut) {
    BodyEmitter inner = emitter;
    body(inner, {isa.tile_rows, is_cut ? last_vectors : isa.tile_vectors, is_cut});
    return Values();
  };
  if (last_vectors == 0) {
    run(false);
    return;
  }
  emitter.builder().branch(
      is_last_panel(emitter, panel), [&] { return run(true); }, [&] { return run(false); });
}

void at_shape(const BodyEmitter& emitter, const Value& panel, const Interval& rows,
              const std::function<void(BodyEmitter&, const TileShape&)>& body) {
  const std::vector<int>& heights = emitter.kernel().tile.heights;
  const std::function<Values(size_t)> choose_from = [&](size_t choice) {
    const auto run = [&] {
      at_width(emitter, panel, [&](BodyEmitter& inner, TileShape shape) {
        shape.height = heights[choice];
        body(inner, shape);
      });
      return Values();
    };
    if (choice + 1 == heights.size()) return run();
    return emitter.builder().branch(rows.end - rows.begin > heights[choice + 1], run,
                                    [&] { return choose_from(choice + 1); });
  };
  choose_from(0);
}

Value sums_width(const BodyEmitter& emitter, const Value& panel, DType dtype) {
  Builder& builder = emitter.builder();
  const Value full = builder.index(builder.target().panel_width(dtype));
  const int last = emitter.kernel().tile.last_vectors * builder.target().tile_lanes(dtype);
  return last == 0 ? full : select(is_last_panel(emitter, panel), last, full);
}

void finish_panel(BodyEmitter emitter, const Value& panel, DType dtype,
                  const std::function<void(BodyEmitter&, const FinishRow&)>& for_each_row) {
  Builder& builder = emitter.builder();
  const ScheduledKernel& kernel = emitter.kernel();
  const int lanes = builder.target().tile_lanes(dtype);
  const int64_t width = builder.target().panel_width(dtype);
  const int over_groups = kernel.find<instruction::Reduce>();
  const int result = over_groups >= 0 ? over_groups : kernel.find<instruction::Result>();
  ScheduledLoop columns = kernel.loop(Role::Column);
  columns.vectorized = true;
  columns.unroll = builder.target().isa.tile_vectors;
  const Value first = panel * width;
  const Interval own{first, codegen::min(first + width, emitter.index(columns.extent))};

  iterate(emitter, columns, own, lanes, {},
          [&](BodyEmitter& strip, const std::vector<Shift>& vectors, const Values& none) {
            const Value column = strip.variable(columns.variable) - first;
            for_each_row(strip, [&](BodyEmitter row, const Pointer& sums) {
              for (const Shift& shift : vectors) {
                row.provide(result, builder.load(sums + column + shift.at(columns.variable), lanes),
                            shift);
                for (const Store& store : kernel.stores) row.store(store, shift);
              }
            });
            return none;
          });
}

void prefetch_lines(const Pointer& start, int64_t elements) {
  for (int64_t i = 0; i < elements; i += cache_line_bytes / size_in_bytes(start.dtype)) {
    if (start.read_only) {
      Builder::of(start).prefetch(start + i, 2);
    } else {
      Builder::of(start).prefetch_to_write(start + i);
    }
  }
}

void prefetch_epilogue(const BodyEmitter& emitter, const Value& panel, DType dtype,
                       const Shift& shift) {
  Builder& builder = emitter.builder();
  const ScheduledKernel& kernel = emitter.kernel();
  const int64_t width = builder.target().panel_width(dtype);
  const int column = kernel.loop(Role::Column).variable;
  const int64_t columns = std::min(width, kernel.loop(Role::Column).extent.range().high);
  BodyEmitter strip = emitter.with(column, panel * width);
  const auto request = [&](const Access& access) {
    const auto moves = [&](const ScheduledLoop& row) {
      return access.offset.depends_on(row.variable);
    };
    if (std::ranges::none_of(kernel.loops_with(Role::Row), moves) ||
        stride_along(access.offset, column) != 1)
      return;
    prefetch_lines(strip.advance(strip.buffer(access), access.offset, shift), columns);
  };
  for (const Instruction& step : kernel.body) {
    const auto* load = step.as<instruction::Load>();
    if (load && step.operands.empty()) request(load->access);
  }
  for (const Store& store : kernel.stores) request(store.access);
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

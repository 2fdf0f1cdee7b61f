#include "kernels/tile.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/error.h"
#include "jit/arithmetic.h"
#include "jit/dot.h"

namespace vitrify::kernels {
namespace {

using jit::Pointer;
using jit::Value;
using jit::Values;

/// Sums in flight that keep two multiply-add units busy. Half will do beside a longer decoder.
constexpr size_t busy_sums = 8;
/// With more multiplications than this, a loop crowds the processor's cache of instructions, and
/// LLVM spills the sums of a dot product. A longer step is taken a few slices at a time.
constexpr size_t most_unrolled_products = 96;
constexpr int unrolled_slices = 4;

/// A row's elements in one slice of the current step: a number, or a word of them.
Value load_left(Scope& scope, const Tile& tile, const Pointer& row, int slice, const Shift& shift) {
  Pointer step = scope.advance(row, tile.row_step, shift);
  if (tile.panel.packing.dot) step.dtype = DType::I32;
  return splat(scope.builder().load(step + slice), scope.builder().target().tile_lanes(step.dtype));
}

void multiply_slice(Scope& scope, const Tile& tile, int slice, const Shift& shift,
                    std::span<Value> sums) {
  const std::optional<DType> dot = tile.panel.packing.dot;
  const Values weights = read_slice(scope, tile.panel, sums.front().dtype, slice, shift,
                                    sums.size() / tile.rows.size());
  auto sum = sums.begin();
  for (const Pointer& row : tile.rows) {
    const Value element = load_left(scope, tile, row, slice, shift);
    for (const Value& weight : weights) {
      *sum = dot ? jit::dot(*dot, element, weight, *sum) : mul_add(element, weight, *sum);
      ++sum;
    }
  }
}

/// Two slices by Winograd's inner product.
void multiply_crossed(Scope& scope, const Tile& tile, int slice, const Shift& shift,
                      std::span<Value> sums) {
  const auto add = [](const Value& a, const Value& b) {
    return reinterpret(reinterpret(a, DType::I16) + reinterpret(b, DType::I16), DType::I32);
  };
  const int partner = slice + Packing::crossing;
  const size_t vectors = sums.size() / tile.rows.size();
  const Values near = read_slice(scope, tile.panel, DType::I32, slice, shift, vectors);
  const Values far = read_slice(scope, tile.panel, DType::I32, partner, shift, vectors);
  auto sum = sums.begin();
  for (const Pointer& row : tile.rows) {
    const Value first = load_left(scope, tile, row, slice, shift);
    const Value second = load_left(scope, tile, row, partner, shift);
    for (size_t v = 0; v < vectors; ++v, ++sum) {
      *sum = jit::dot(DType::I16, add(first, far[v]), add(second, near[v]), *sum);
    }
    scope.builder().keep_order();
  }
}

/// Whole steps, whose products are summed in int16 and then widened.
void multiply_pairs(Scope& scope, const Tile& tile, const std::vector<Shift>& steps,
                    std::span<Value> sums) {
  jit::Builder& builder = scope.builder();
  const Packing& packing = tile.panel.packing;
  expect(std::ssize(steps) * packing.slices() <= packing.slices_in_int16(),
         "a trip's sums fit in int16");
  Values narrow(sums.size());
  for (const Shift& shift : steps) {
    for (int slice = 0; slice < packing.slices(); ++slice) {
      const Values weights =
          read_slice(scope, tile.panel, DType::I32, slice, shift, sums.size() / tile.rows.size());
      auto sum = narrow.begin();
      for (const Pointer& row : tile.rows) {
        const Value element = load_left(scope, tile, row, slice, shift);
        for (const Value& weight : weights) {
          const Value pairs = jit::dot_of_pairs(element, weight);
          *sum = *sum ? *sum + pairs : pairs;
          ++sum;
        }
      }
      builder.keep_order();
    }
  }
  const Value ones = builder.constant(Scalar::integer(DType::I32, 0x10001), sums[0].lanes);
  for (size_t i = 0; i < sums.size(); ++i) {
    sums[i] = jit::dot(DType::I16, reinterpret(narrow[i], DType::I32), ones, sums[i]);
  }
}

/// Runs the first `slices` of each step. `sums` may be several sets of `set` vectors, which take
/// the slices in turn.
void run_slices(Scope& scope, const Tile& tile, const std::vector<Shift>& steps, int slices,
                std::span<Value> sums, size_t set) {
  const Packing& packing = tile.panel.packing;
  size_t turn = 0;
  for (const Shift& shift : steps) {
    for (int slice = 0; slice < slices; ++slice) {
      if (packing.is_crossed() && slice / Packing::crossing % 2 == 1) continue;
      const auto run = packing.is_crossed() ? multiply_crossed : multiply_slice;
      run(scope, tile, slice, shift, sums.subspan(turn++ * set % sums.size(), set));
      scope.builder().keep_order();
    }
  }
}

/// Slices that are decoded already are all alike, so a long step of them is a loop.
void run_steps(Scope& scope, const Tile& tile, const std::vector<Shift>& steps,
               std::span<Value> sums, size_t set) {
  jit::Builder& builder = scope.builder();
  const Packing& packing = tile.panel.packing;
  if (builder.target().sums_pairs(packing.dot)) return multiply_pairs(scope, tile, steps, sums);
  const int most = packing.is_crossed() ? 2 * Packing::crossing : unrolled_slices;
  if (!tile.panel.is_decoded || packing.slices() * set <= most_unrolled_products ||
      packing.slices() % most != 0) {
    return run_slices(scope, tile, steps, packing.slices(), sums, set);
  }
  const auto trip = [&](const Value& first, Values now) {
    Tile part = tile;
    for (Pointer& row : part.rows) row = row + first * packing.slice_depth();
    part.panel.rows.start =
        part.panel.rows.start + first * builder.target().panel_width(sums[0].dtype);
    Scope inner = scope;
    run_slices(inner, part, steps, most, now, set);
    return now;
  };
  const Values start(sums.begin(), sums.end());
  std::ranges::copy(
      builder.loop(builder.index(0), builder.index(packing.slices()), most, start, trip),
      sums.begin());
}

/// Asks for what `steps` steps should cover, and moves `position` past it.
void prefetch_for(jit::Builder& builder, const Prefetch& prefetch, size_t steps, Value& position) {
  const auto elements =
      static_cast<int64_t>(std::ceil(prefetch.elements_per_step * static_cast<double>(steps)));
  const int64_t line = cache_line_bytes / size_in_bytes(prefetch.from.dtype);
  for (int64_t ahead = 0; ahead < elements; ahead += line) {
    builder.prefetch(prefetch.from + position + ahead, 2);
  }
  position = position + elements;
}

/// Runs the depth's loops from `level` on, and `innermost` within the last.
Values run_depth(Scope& scope, const Tile& tile, size_t level, const Values& carried,
                 const Trip& innermost) {
  const plan::Loop& loop = tile.depth[level];
  const Interval interval =
      level == 0 ? tile.outer_depth : Interval{scope.builder().index(0), scope.index(loop.extent)};
  if (level + 1 == tile.depth.size()) return iterate(scope, loop, interval, 1, carried, innermost);
  return iterate(scope, loop, interval, 1, carried,
                 [&](Scope& inner, const std::vector<Shift>& /*one*/, const Values& now) {
                   return run_depth(inner, tile, level + 1, now, innermost);
                 });
}

Value is_last_panel(Scope scope, const Value& panel) {
  return equal(panel + 1, scope.index(scope.kernel().loop(plan::Role::Panels).extent));
}

}  // namespace

Values multiply(Scope& scope, const Tile& tile, const Values& sums) {
  jit::Builder& builder = scope.builder();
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
  carried = run_depth(scope, tile, 0, carried,
                      [&](Scope& inner, const std::vector<Shift>& steps, Values now) {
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

Panel decode_panel(Scope& scope, const Tile& tile, DType dtype, const Pointer& to) {
  const Packing& packing = tile.panel.packing;
  const int64_t width = scope.builder().target().panel_width(dtype);
  const int vectors = scope.builder().target().isa.tile_vectors;
  Extent step = 0;
  Extent inner = width * packing.slices();
  for (const plan::Loop& loop : std::views::reverse(tile.depth)) {
    step += loop.index() * inner;
    if (&loop != &tile.depth.front()) inner *= loop.extent;
  }
  const Stream copy{to + -(tile.outer_depth.begin * scope.index(inner)), step};
  run_depth(scope, tile, 0, {},
            [&](Scope& now, const std::vector<Shift>& steps, const Values& none) {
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

std::vector<Pointer> row_addresses(const Scope& scope, const plan::Access& matrix,
                                   const Extent& step, const plan::Loop& rows, const Value& first,
                                   const Value& last, int height) {
  std::vector<Pointer> addresses;
  for (int i = 0; i < height; ++i) {
    Scope row = scope.with(rows.variable, i == 0 ? first : jit::min(first + i, last));
    addresses.push_back(row.advance(row.buffer(matrix), matrix.offset - step));
  }
  return addresses;
}

Interval deal_rows(Scope& scope, const plan::Loop& rows, const Value& tile) {
  const Value count = scope.index(scope.kernel().loop(plan::Role::Tiles).extent);
  const Value total = scope.index(rows.extent);
  const Value least = unsigned_div(total, count);
  const Value taller = total - least * count;
  const auto start = [&](const Value& number) { return number * least + jit::min(number, taller); };
  return {start(tile), start(tile + 1)};
}

void at_width(const Scope& scope, const Value& panel,
              const std::function<void(Scope&, const TileShape&)>& body) {
  const Isa& isa = scope.builder().target().isa;
  const int last_vectors = scope.kernel().tile.last_vectors;
  const auto run = [&](bool is_cut) {
    Scope inner = scope;
    body(inner, {isa.tile_rows, is_cut ? last_vectors : isa.tile_vectors, is_cut});
    return Values();
  };
  if (last_vectors == 0) {
    run(false);
    return;
  }
  scope.builder().branch(
      is_last_panel(scope, panel), [&] { return run(true); }, [&] { return run(false); });
}

void at_shape(const Scope& scope, const Value& panel, const Interval& rows,
              const std::function<void(Scope&, const TileShape&)>& body) {
  const std::vector<int>& heights = scope.kernel().tile.heights;
  const std::function<Values(size_t)> choose_from = [&](size_t choice) {
    const auto run = [&] {
      at_width(scope, panel, [&](Scope& inner, TileShape shape) {
        shape.height = heights[choice];
        body(inner, shape);
      });
      return Values();
    };
    if (choice + 1 == heights.size()) return run();
    return scope.builder().branch(rows.end - rows.begin > heights[choice + 1], run,
                                  [&] { return choose_from(choice + 1); });
  };
  choose_from(0);
}

Value sums_width(const Scope& scope, const Value& panel, DType dtype) {
  jit::Builder& builder = scope.builder();
  const Value full = builder.index(builder.target().panel_width(dtype));
  const int last = scope.kernel().tile.last_vectors * builder.target().tile_lanes(dtype);
  return last == 0 ? full : select(is_last_panel(scope, panel), last, full);
}

void finish_panel(Scope scope, const Value& panel, DType dtype,
                  const std::function<void(Scope&, const FinishRow&)>& for_each_row) {
  jit::Builder& builder = scope.builder();
  const plan::Kernel& kernel = scope.kernel();
  const int lanes = builder.target().tile_lanes(dtype);
  const int64_t width = builder.target().panel_width(dtype);
  const int over_groups = kernel.find<plan::instruction::Reduce>();
  const int result = over_groups >= 0 ? over_groups : kernel.find<plan::instruction::Result>();
  plan::Loop columns = kernel.loop(plan::Role::Column);
  columns.vectorized = true;
  columns.unroll = builder.target().isa.tile_vectors;
  const Value first = panel * width;
  const Interval own{first, jit::min(first + width, scope.index(columns.extent))};

  iterate(scope, columns, own, lanes, {},
          [&](Scope& strip, const std::vector<Shift>& vectors, const Values& none) {
            const Value column = strip.variable(columns.variable) - first;
            for_each_row(strip, [&](Scope row, const Pointer& sums) {
              for (const Shift& shift : vectors) {
                row.provide(result, builder.load(sums + column + shift.at(columns.variable), lanes),
                            shift);
                for (const plan::Store& store : kernel.stores) row.store(store, shift);
              }
            });
            return none;
          });
}

void prefetch_lines(const Pointer& start, int64_t elements) {
  for (int64_t i = 0; i < elements; i += cache_line_bytes / size_in_bytes(start.dtype)) {
    if (start.read_only) {
      start.builder->prefetch(start + i, 2);
    } else {
      start.builder->prefetch_to_write(start + i);
    }
  }
}

void prefetch_epilogue(const Scope& scope, const Value& panel, DType dtype, const Shift& shift) {
  jit::Builder& builder = scope.builder();
  const plan::Kernel& kernel = scope.kernel();
  const int64_t width = builder.target().panel_width(dtype);
  const int column = kernel.loop(plan::Role::Column).variable;
  const int64_t columns = std::min(width, kernel.loop(plan::Role::Column).extent.range().high);
  Scope strip = scope.with(column, panel * width);
  const auto request = [&](const plan::Access& access) {
    const auto moves = [&](const plan::Loop& row) {
      return access.offset.depends_on(row.variable);
    };
    if (std::ranges::none_of(kernel.loops_with(plan::Role::Row), moves) ||
        plan::stride_along(access.offset, column) != 1)
      return;
    prefetch_lines(strip.advance(strip.buffer(access), access.offset, shift), columns);
  };
  for (const plan::Instruction& step : kernel.body) {
    const auto* load = step.as<plan::instruction::Load>();
    if (load && step.operands.empty()) request(load->access);
  }
  for (const plan::Store& store : kernel.stores) request(store.access);
}

Values zero_sums(jit::Builder& builder, DType dtype, int vectors) {
  const Target& target = builder.target();
  const Value zero = builder.constant(Scalar::integer(dtype, 0), target.tile_lanes(dtype));
  Values sums(vectors, zero);
  return sums;
}

Values load_sums(const Pointer& from, int vectors) {
  const int lanes = from.builder->target().tile_lanes(from.dtype);
  Values sums;
  for (int64_t i = 0; i < vectors; ++i) {
    sums.push_back(from.builder->load(from + i * lanes, lanes));
  }
  return sums;
}

void store_sums(const Pointer& to, const Values& sums) {
  for (int64_t i = 0; i < std::ssize(sums); ++i) to.builder->store(to + i * sums[i].lanes, sums[i]);
}

}  // namespace vitrify::kernels

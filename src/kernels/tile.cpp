#include "kernels/tile.h"

#include <algorithm>
#include <cmath>

#include "jit/arithmetic.h"

namespace vitrify::kernels {
namespace {

using jit::Pointer;
using jit::Value;
using jit::Values;

void step_once(Scope& scope, const Tile& tile, const Shift& shift, Values& sums) {
  jit::Builder& builder = scope.builder();
  const int vectors = builder.target().isa.tile_vectors;
  const int64_t lanes = sums.front().lanes;
  const Pointer panel = scope.advance(tile.panel, tile.panel_step, shift);
  Values weights;
  for (int v = 0; v < vectors; ++v) {
    weights.push_back(
        convert(builder.load(panel + v * lanes, sums.front().lanes), sums.front().dtype));
  }
  auto sum = sums.begin();
  for (const Pointer& row : tile.rows) {
    const Value element = splat(builder.load(scope.advance(row, tile.row_step, shift)), sum->lanes);
    for (const Value& weight : weights) {
      *sum = mul_add(element, weight, *sum);
      ++sum;
    }
  }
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

/// The last of the carried values are how far each prefetch has come.
Values run_depth(Scope& scope, const Tile& tile, size_t level, const Values& carried) {
  jit::Builder& builder = scope.builder();
  const plan::Loop& loop = tile.depth[level];
  const Interval interval =
      level == 0 ? tile.outer_depth : Interval{builder.index(0), scope.index(loop.extent)};
  return iterate(scope, loop, interval, 1, carried,
                 [&](Scope& inner, const std::vector<Shift>& steps, Values now) {
                   if (level + 1 < tile.depth.size()) return run_depth(inner, tile, level + 1, now);
                   auto position = now.rbegin();
                   for (const Prefetch& prefetch : tile.prefetches)
                     prefetch_for(builder, prefetch, steps.size(), *position++);
                   for (const Shift& shift : steps) {
                     step_once(inner, tile, shift, now);
                     builder.keep_order();
                   }
                   return now;
                 });
}

}  // namespace

Values multiply(Scope& scope, const Tile& tile, const Values& sums) {
  Values carried = sums;
  carried.resize(sums.size() + tile.prefetches.size(), scope.builder().index(0));
  carried = run_depth(scope, tile, 0, carried);
  carried.resize(sums.size());
  return carried;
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

void at_height(const Scope& scope, const Interval& rows,
               const std::function<void(Scope&, int)>& body) {
  const std::vector<int>& heights = scope.kernel().tile.heights;
  const std::function<Values(size_t)> choose_from = [&](size_t choice) {
    const auto run = [&] {
      Scope inner = scope;
      body(inner, heights[choice]);
      return Values();
    };
    if (choice + 1 == heights.size()) return run();
    return scope.builder().branch(rows.end - rows.begin > heights[choice + 1], run,
                                  [&] { return choose_from(choice + 1); });
  };
  choose_from(0);
}

void finish_panel(Scope scope, const Value& panel, DType dtype,
                  const std::function<void(Scope&, const FinishRow&)>& for_each_row) {
  jit::Builder& builder = scope.builder();
  const plan::Kernel& kernel = scope.kernel();
  const int lanes = builder.target().tile_lanes(dtype);
  const int64_t width = builder.target().panel_width(dtype);
  const int result = kernel.find<plan::instruction::Result>();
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

void prefetch_epilogue(const Scope& scope, const Value& panel, DType dtype, const Shift& shift) {
  jit::Builder& builder = scope.builder();
  const plan::Kernel& kernel = scope.kernel();
  const int64_t width = builder.target().panel_width(dtype);
  const int column = kernel.loop(plan::Role::Column).variable;
  Scope strip = scope.with(column, panel * width);
  const auto request = [&](const plan::Access& access) {
    const auto moves = [&](const plan::Loop& row) {
      return access.offset.depends_on(row.variable);
    };
    if (std::ranges::none_of(kernel.loops_with(plan::Role::Row), moves) ||
        plan::stride_along(access.offset, column) != 1)
      return;
    const Pointer start = strip.advance(strip.buffer(access), access.offset, shift);
    for (int64_t ahead = 0; ahead < width;
         ahead += cache_line_bytes / size_in_bytes(access.dtype)) {
      if (start.read_only) {
        builder.prefetch(start + ahead, 2);
      } else {
        builder.prefetch_to_write(start + ahead);
      }
    }
  };
  for (const plan::Instruction& step : kernel.body) {
    const auto* load = step.as<plan::instruction::Load>();
    if (load && step.operands.empty()) request(load->access);
  }
  for (const plan::Store& store : kernel.stores) request(store.access);
}

Values zero_sums(jit::Builder& builder, DType dtype, int height) {
  const Target& target = builder.target();
  const Value zero = builder.constant(Scalar::integer(dtype, 0), target.tile_lanes(dtype));
  Values sums(static_cast<size_t>(height) * target.isa.tile_vectors, zero);
  return sums;
}

Values load_sums(const Pointer& from, int height) {
  const Target& target = from.builder->target();
  const int lanes = target.tile_lanes(from.dtype);
  Values sums;
  for (int64_t i = 0; i < int64_t{height} * target.isa.tile_vectors; ++i) {
    sums.push_back(from.builder->load(from + i * lanes, lanes));
  }
  return sums;
}

void store_sums(const Pointer& to, const Values& sums) {
  for (int64_t i = 0; i < std::ssize(sums); ++i) to.builder->store(to + i * sums[i].lanes, sums[i]);
}

}  // namespace vitrify::kernels

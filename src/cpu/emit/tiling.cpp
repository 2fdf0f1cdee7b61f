#include "cpu/emit/tiling.h"

#include <algorithm>

#include "codegen/arithmetic.h"

namespace vitrify::cpu {
namespace {

using codegen::Pointer;
using codegen::Value;
using codegen::Values;

Value is_last_panel(BodyEmitter emitter, const Value& panel) {
  return equal(panel + 1, emitter.index(emitter.kernel().loop(role::panels).extent));
}

void at_width(const BodyEmitter& emitter, const Value& panel, int height,
              const std::function<void(BodyEmitter&, const TileShape&)>& body) {
  const Isa& isa = emitter.builder().target().isa;
  const int last_vectors = emitter.kernel().tile.last_vectors;
  const auto run = [&](bool is_cut) {
    BodyEmitter inner = emitter;
    body(inner, {height, is_cut ? last_vectors : isa.tile_vectors, is_cut});
    return Values();
  };
  if (last_vectors == 0) {
    run(false);
    return;
  }
  emitter.builder().branch(
      is_last_panel(emitter, panel), [&] { return run(true); }, [&] { return run(false); });
}

}  // namespace

std::vector<Pointer> row_addresses(const BodyEmitter& emitter, const Access& matrix,
                                   const Extent& step, const ScheduledLoop& rows,
                                   const Value& first, const Value& last, int height) {
  std::vector<Pointer> addresses;
  for (int i = 0; i < height; ++i) {
    BodyEmitter row =
        emitter.with(rows.variable, i == 0 || !last ? first + i : codegen::min(first + i, last));
    addresses.push_back(row.advance(row.buffer(matrix), matrix.offset - step));
  }
  return addresses;
}

Interval deal_rows(BodyEmitter& emitter, const ScheduledLoop& rows, const Value& tile) {
  const Value count = emitter.index(emitter.kernel().loop(role::tiles).extent);
  const Value total = emitter.index(rows.extent);
  const Value least = unsigned_div(total, count);
  const Value shorter = count - (total - least * count);
  const auto start = [&](const Value& number) {
    return number * least + codegen::max(number - shorter, 0);
  };
  return {start(tile), start(tile + 1)};
}

void at_shape(const BodyEmitter& emitter, const Value& panel, const Interval& rows,
              const std::function<void(BodyEmitter&, const TileShape&)>& body) {
  const std::vector<int>& heights = emitter.kernel().tile.heights;
  const std::function<Values(size_t)> choose_from = [&](size_t choice) {
    const auto run = [&] {
      at_width(emitter, panel, heights[choice], body);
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
    if (builder.is_in_scratch(access.slot) ||
        std::ranges::none_of(kernel.loops_with(Role::Row), moves) ||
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

}  // namespace vitrify::cpu

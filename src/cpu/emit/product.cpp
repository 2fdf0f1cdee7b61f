// Matrix products, and convolutions as products.
//
// The right side is packed in *panels*, each as wide as a register tile. The rows are dealt evenly
// into *tiles*, so that two heights serve them all. A task is a block of tiles and panels:
//
//   for each chunk of the depth
//     for AMX: pack the block's rows into scratch memory
//     for each panel (or within each tile, if the weights are small)
//       if it is compressed and serves several tiles: decode it into scratch memory
//       for each tile
//         run the register tile, starting from the sums that the previous chunk left
//         leave the sums in scratch memory
//         after the last chunk: for each row, run the body on the sums and store
//
// If the depth is cut into *groups* with their own scales, the tile starts from zero in each. The
// body scales its results while they are in registers, and they are added to the sums.
//
// The sums pass through memory so that the epilogue is one short loop, not a copy for each
// register. Only after a short depth, where that would show, does a cheap one take them directly.

#include <cmath>

#include "base/checked.h"
#include "codegen/arithmetic.h"
#include "cpu/emit/amx.h"
#include "cpu/emit/templates.h"
#include "cpu/emit/tiling.h"

namespace vitrify::cpu {
namespace {

using codegen::Pointer;
using codegen::Value;
using codegen::Values;

/// How far ahead a tile fetches a panel that it alone uses, and the scales of its groups.
constexpr int64_t bytes_ahead = 4096;
constexpr int64_t panels_ahead = 2;

class ProductEmitter {
 public:
  explicit ProductEmitter(BodyEmitter& emitter)
      : builder_(emitter.builder()),
        kernel_(emitter.kernel()),
        packing_(kernel_.packing()),
        left_(kernel_.operands[0]),
        over_groups_(kernel_.find<instruction::Reduce>()),
        tile_dtype_(kernel_.tile_dtype()),
        sum_dtype_(over_groups_ >= 0 ? kernel_.body[over_groups_].dtype : tile_dtype_),
        width_(builder_.target().panel_width(tile_dtype_)),
        tiles_(kernel_.loop(role::tiles)),
        panels_(kernel_.loop(role::panels)),
        row_(kernel_.loop(Role::Row)),
        depth_(kernel_.loops_with(Role::Reduced)),
        intervals_(task_intervals(emitter)) {
    std::ranges::copy(kernel_.loops_with(Role::Depth), std::back_inserter(depth_));
    for (size_t i = 1; i < depth_.size(); ++i) inner_steps_ *= depth_[i].extent;
  }

  void run(BodyEmitter emitter) {
    for (const ScheduledLoop& loop : kernel_.loops_with(Role::Parallel)) {
      emitter = emitter.with(loop.variable, intervals_.at(loop.variable).begin);
    }
    for (int i = 0; i < std::ssize(kernel_.body); ++i) {
      const auto* choice = kernel_.body[i].as<instruction::Bind>();
      if (choice && kernel_.operands[1].offset.depends_on(choice->variable)) {
        emitter = emitter.with(choice->variable, emitter.value(i));
      }
    }
    const auto run_task = [&](bool decodes) {
      BodyEmitter task = emitter;
      return for_each_chunk(task, depth_[0], {},
                            [&](BodyEmitter& chunk, const Interval& depth, const Values& none) {
                              run_chunk(chunk, depth, decodes);
                              return none;
                            });
    };
    if (packs_rows()) {
      return amx::with_tiles(builder_, depth_.back().unroll * packing_.step_bytes(),
                             [&] { run_task(kernel_.tile.decodes_panels); });
    }
    if (!kernel_.tile.decodes_panels || tiles_.extent.range().low > 1) {
      run_task(kernel_.tile.decodes_panels);
      return;
    }
    builder_.branch(
        emitter.index(tiles_.extent) > 1, [&] { return run_task(true); },
        [&] { return run_task(false); });
  }

  /// It holds the sums, a decoded panel and the packed rows.
  Extent scratch_bytes() const {
    const Extent rows = packed_tile_elements() * (tiles_.chunk * size_in_bytes(left_.dtype));
    return sums_bytes() + decoded_bytes() + (packs_rows() ? rows : 0);
  }

 private:
  bool packs_rows() const { return packing_.unit == Unit::Tiles; }
  Extent chunk_steps() const {
    return inner_steps_ * (is_chunked() ? depth_[0].chunk : depth_[0].extent);
  }
  Extent decoded_bytes() const {
    if (!kernel_.tile.decodes_panels) return 0;
    return chunk_steps() * (packing_.slices() * width_ * size_in_bytes(tile_dtype_));
  }
  Extent packed_tile_elements() const {
    return chunk_steps() * (int64_t{packing_.step_depth()} * amx_rows);
  }
  Pointer packed_rows(BodyEmitter& emitter, const Value& tile) const {
    return builder_.scratch(left_.dtype, sums_bytes()) +
           emitter.index(floor_div(decoded_bytes(), size_in_bytes(left_.dtype))) +
           (tile - intervals_.at(tiles_.variable).begin) * emitter.index(packed_tile_elements());
  }

  bool is_chunked() const { return depth_[0].chunk > 0; }
  int64_t tile_elements() const { return kernel_.tile.heights.front() * width_; }
  int64_t sums_bytes() const {
    const int64_t tiles = is_chunked() ? tiles_.chunk * panels_.chunk : 1;
    return checked::round_up(tiles * tile_elements() * size_in_bytes(sum_dtype_), cache_line_bytes);
  }

  /// The terms of an operand's offset that the depth's loops move.
  Extent step_of(const Access& operand) const {
    std::vector<int> variables;
    for (const ScheduledLoop& loop : depth_) variables.push_back(loop.variable);
    return terms_with(operand.offset, variables);
  }

  Stream stream(BodyEmitter& emitter, int operand) const {
    const Access& access = kernel_.operands[operand];
    return {emitter.advance(emitter.buffer(access), access.offset - step_of(access)),
            step_of(access)};
  }

  /// The work on the current panel, for rows that are still to be named.
  Microkernel prepare_panel(BodyEmitter& emitter, const Interval& depth, bool decodes) const {
    const Panel panel{stream(emitter, 1), packing_,
                      packing_.has_side() ? stream(emitter, 2) : Stream()};
    Microkernel work{{}, step_of(left_), panel, depth_, depth};
    if (!decodes) return work;
    const Pointer copy = builder_.scratch(packing_.dot ? DType::I32 : tile_dtype_, sums_bytes());
    work.panel = decode_panel(emitter, work, tile_dtype_, copy);
    return work;
  }

  void pack_rows(BodyEmitter emitter, const Value& tile, const Interval& depth) const {
    const Interval rows = deal_rows(emitter, row_, tile);
    const Pointer packed = packed_rows(emitter, tile);
    builder_.loop(rows.begin, rows.end, 1, [&](const Value& number) {
      BodyEmitter row = emitter.with(row_.variable, number);
      const Stream source = stream(row, 0);
      amx::pack_row(row, {{source.start}, source.step, {.packing = packing_}, depth_, depth},
                    number - rows.begin, packed);
    });
  }

  void run_chunk(const BodyEmitter& emitter, const Interval& depth, bool decodes) {
    const auto for_each = [&](const ScheduledLoop& loop,
                              const std::function<void(const Value&)>& body) {
      builder_.loop(intervals_.at(loop.variable).begin, intervals_.at(loop.variable).end, 1, body);
    };
    if (packs_rows()) for_each(tiles_, [&](const Value& tile) { pack_rows(emitter, tile, depth); });
    if (kernel_.tile.panels_inside) {
      for_each(tiles_, [&](const Value& tile) {
        for_each(panels_, [&](const Value& panel) {
          BodyEmitter inner = emitter.with(panels_.variable, panel);
          run_tile(inner, tile, prepare_panel(inner, depth, false));
        });
      });
      return;
    }
    for_each(panels_, [&](const Value& panel) {
      BodyEmitter inner = emitter.with(panels_.variable, panel);
      const Microkernel work = prepare_panel(inner, depth, decodes);
      for_each(tiles_, [&](const Value& tile) { run_tile(inner, tile, work); });
    });
  }

  void run_tile(BodyEmitter emitter, const Value& tile, Microkernel work) {
    const Interval depth = work.outer_depth;
    const Value tile_in_block = tile - intervals_.at(tiles_.variable).begin;
    const Value panel = emitter.variable(panels_.variable);
    Pointer sums = builder_.scratch(sum_dtype_, 0);
    if (is_chunked()) {
      const Value panel_in_block = panel - intervals_.at(panels_.variable).begin;
      sums = sums + (panel_in_block * tiles_.chunk + tile_in_block) * tile_elements();
    }
    const Interval rows = deal_rows(emitter, row_, tile);
    work.prefetches = what_to_fetch(emitter, tile, work);
    builder_.loop(rows.begin, rows.end, 1, [&](const Value& number) {
      prefetch_epilogue(emitter.with(row_.variable, number), panel, sum_dtype_);
    });
    at_shape(emitter, panel, rows, [&](BodyEmitter& inner, const TileShape& shape) {
      Microkernel own = work;
      if (packs_rows()) {
        amx::use_packed_rows(inner, own, packed_rows(inner, tile));
      } else {
        // If the rows are known, a short tile is followed by another, whose first it reads too.
        const Value last = row_.extent.is_constant() ? Value() : rows.end - 1;
        own.rows = row_addresses(inner, left_, own.row_step, row_, rows.begin, last, shape.height);
      }
      if (over_groups_ >= 0) return sum_groups(inner, own, shape, rows, sums);
      if (!kernel_.tile.finishes_in_registers) {
        return multiply_in_memory(inner, own, shape, sums, depth.begin > 0);
      }
      finish_tile(inner, multiply(inner, own, zero_sums(builder_, tile_dtype_, shape.size())),
                  shape, rows);
    });
    if (kernel_.tile.finishes_in_registers) return;

    const Value stride = sums_width(emitter, panel, sum_dtype_);
    const auto for_each_row = [&](BodyEmitter& strip, const FinishRow& finish_row) {
      builder_.loop(rows.begin, rows.end, 1, [&](const Value& number) {
        finish_row(strip.with(row_.variable, number), sums + (number - rows.begin) * stride);
      });
    };
    const Value is_last = is_chunked() ? equal(depth.end, emitter.index(depth_[0].extent))
                                       : builder_.constant(Scalar::integer(DType::Bool, 1));
    builder_.when(is_last, [&] { finish_panel(emitter, panel, sum_dtype_, for_each_row); });
  }

  void finish_tile(const BodyEmitter& emitter, const Values& results, const TileShape& shape,
                   const Interval& rows) const {
    const int64_t lanes = results.front().lanes;
    const int column = kernel_.loop(Role::Column).variable;
    const BodyEmitter strip = emitter.with_lanes(
        column, emitter.variable(panels_.variable) * width_, results.front().lanes, {});
    const int sure = row_.extent.is_constant() ? shape.height - 1 : 1;
    for (int i = 0; i < shape.height; ++i) {
      builder_.when(
          i < sure ? builder_.constant(Scalar::integer(DType::Bool, 1)) : rows.begin + i < rows.end,
          [&] {
            BodyEmitter row = strip.with(row_.variable, rows.begin + i);
            for (int vector = 0; vector < shape.vectors; ++vector) {
              const Shift shift{{column, vector * lanes}};
              row.provide(kernel_.find<instruction::Result>(), results[i * shape.vectors + vector],
                          shift);
              for (const Store& store : kernel_.stores) row.store(store, shift);
            }
          });
    }
  }

  /// Runs the tile on each group in turn, and adds what the body makes of its results to `sums`.
  void sum_groups(const BodyEmitter& emitter, const Microkernel& work, const TileShape& shape,
                  const Interval& rows, const Pointer& sums) {
    const Interval& groups = work.outer_depth;
    builder_.when(equal(groups.begin, 0),
                  [&] { store_sums(sums, zero_sums(builder_, sum_dtype_, shape.size())); });
    builder_.loop(groups.begin, groups.end, 1, [&](const Value& group) {
      BodyEmitter inner = emitter.with(depth_[0].variable, group);
      prefetch_next_scales(inner);
      Microkernel part = work;
      part.depth = work.depth.subspan(1);
      part.outer_depth = {builder_.index(0), inner.index(depth_[1].extent)};
      for (Prefetch& prefetch : part.prefetches) {
        const double steps = static_cast<double>(inner_steps_.constant_term());
        prefetch.from =
            prefetch.from +
            (group - groups.begin) * std::llround(std::ceil(prefetch.elements_per_step * steps));
      }
      multiply_by_rows(inner, part, shape, tile_dtype_, [&](const Value& row, const Values& own) {
        add_group(inner.with(row_.variable, codegen::min(rows.begin + row, rows.end - 1)), own,
                  shape, sums + row * (shape.vectors * own.front().lanes));
      });
    });
  }

  /// For one row.
  void add_group(const BodyEmitter& emitter, const Values& results, const TileShape& shape,
                 const Pointer& sums) {
    const int lanes = results.front().lanes;
    const int term = kernel_.body[over_groups_].operands[0];
    for (int64_t i = 0; i < std::ssize(results); ++i) {
      BodyEmitter vector = at_vector(emitter, shape, i, lanes);
      vector.provide(kernel_.find<instruction::Result>(), results[i]);
      builder_.store(sums + i * lanes,
                     vector.add_to(builder_.load(sums + i * lanes, lanes), term, {}));
    }
  }

  /// An emitter for one vector of the current panel, in which no load passes the last column.
  BodyEmitter at_vector(BodyEmitter emitter, const TileShape& shape, int64_t vector,
                        int lanes) const {
    const ScheduledLoop& columns = kernel_.loop(Role::Column);
    const Value first = emitter.variable(panels_.variable) * width_ + vector * lanes;
    if (!shape.is_cut) return emitter.with_lanes(columns.variable, first, lanes, {});
    const Value end = emitter.index(columns.extent);
    const Value start =
        codegen::min(emitter.index(panels_.extent - 1) * width_ + vector * lanes, end - 1);
    return emitter.with_lanes(columns.variable, start, lanes, codegen::min(end - start, lanes));
  }

  /// A group's scales lie a row of them apart, which the processor does not foresee.
  void prefetch_next_scales(const BodyEmitter& emitter) const {
    const int column = kernel_.loop(Role::Column).variable;
    BodyEmitter ahead =
        emitter.with(column, (emitter.variable(panels_.variable) + panels_ahead) * width_);
    for (const Instruction& step : kernel_.body) {
      const auto* load = step.as<instruction::Load>();
      if (!load || load->access.offset.variables() != std::vector{depth_[0].variable, column})
        continue;
      prefetch_lines(ahead.advance(ahead.buffer(load->access), load->access.offset), width_);
    }
  }

  std::vector<Prefetch> what_to_fetch(BodyEmitter& emitter, const Value& tile,
                                      const Microkernel& work) const {
    if (kernel_.tile.panels_inside) return {};
    if (tiles_.extent != 1 && work.panel.is_decoded == kernel_.tile.decodes_panels) {
      const auto share = [&](int operand, int64_t step_rows) {
        return share_of_next_panel(emitter, tile, work.outer_depth, operand, step_rows);
      };
      if (!packing_.sparse) return {share(1, packing_.step_rows())};
      return {share(1, packing_.step_rows()), share(2, 1)};
    }
    if (!kernel_.tile.fetches_ahead) return {};
    const Pointer start = work.panel.rows.start;
    const int64_t per_step = width_ * packing_.step_rows();
    const Value begin = work.outer_depth.begin * emitter.index(inner_steps_ * per_step);
    return {{start + (begin + bytes_ahead / size_in_bytes(start.dtype)),
             static_cast<double>(per_step)}};
  }

  /// Each tile that uses a panel fetches its share of the piece of a panel that is needed next.
  Prefetch share_of_next_panel(BodyEmitter& emitter, const Value& tile, const Interval& depth,
                               int operand, int64_t step_rows) const {
    const int64_t step_elements = width_ * step_rows;
    const Extent inner = inner_steps_ * step_elements;
    const Value per_step = emitter.index(inner);
    const Value panel_elements = emitter.index(inner * depth_[0].extent);
    Value next = panel_elements;
    if (is_chunked()) {
      const Interval& panels = intervals_.at(panels_.variable);
      const Value panel = emitter.variable(panels_.variable);
      const Value in_next_chunk = (panels.begin - panel) * panel_elements + depth.end * per_step;
      const Value after_last =
          select(depth.end < emitter.index(depth_[0].extent), in_next_chunk, next);
      next = select(panel + 1 < panels.end, next + depth.begin * per_step, after_last);
    }
    const int64_t sharers = kernel_.tile.fetching_tiles;
    const Value share = unsigned_div((depth.end - depth.begin) * per_step, sharers);
    const Value turn = tile - unsigned_div(tile, sharers) * sharers;
    return {stream(emitter, operand).start + (next + share * turn),
            static_cast<double>(step_elements) / static_cast<double>(sharers)};
  }

  Builder& builder_;
  const ScheduledKernel& kernel_;
  const Packing& packing_;
  const Access& left_;
  int over_groups_;  ///< The instruction that sums over the groups, or -1.
  DType tile_dtype_;
  DType sum_dtype_;
  int64_t width_;
  const ScheduledLoop& tiles_;
  const ScheduledLoop& panels_;
  const ScheduledLoop& row_;
  std::vector<ScheduledLoop> depth_;  ///< The groups, if any, and then the steps.
  Extent inner_steps_ = 1;            ///< In one trip of the outermost of those loops.
  std::map<int, Interval> intervals_;
};

}  // namespace

Extent emit_product(BodyEmitter& emitter) {
  ProductEmitter product(emitter);
  product.run(emitter);
  return product.scratch_bytes();
}

}  // namespace vitrify::cpu

// Matrix products, and convolutions as products.
//
// The right side is packed in *panels*, each as wide as a register tile. The rows are dealt evenly
// into *tiles*, so that two heights serve them all. A task is a block of tiles and panels:
//
//   for each chunk of the depth
//     for each panel, and each tile (or the other way round)
//       run the register tile, starting from the sums that the previous chunk left
//       leave the sums in scratch memory
//       after the last chunk: for each row, run the body on the sums and store
//
// The sums pass through memory so that the epilogue is one short loop, not a copy for each
// register.

#include "jit/arithmetic.h"
#include "kernels/skeletons.h"
#include "kernels/tile.h"

namespace vitrify::kernels {
namespace {

using jit::Pointer;
using jit::Value;
using jit::Values;
using plan::Loop;
using plan::Role;

class ProductEmitter {
 public:
  explicit ProductEmitter(Scope& scope)
      : builder_(scope.builder()),
        kernel_(scope.kernel()),
        left_(kernel_.operands[0]),
        right_(kernel_.operands[1]),
        width_(builder_.target().panel_width(left_.dtype)),
        tiles_(kernel_.loop(Role::Tiles)),
        panels_(kernel_.loop(Role::Panels)),
        depth_(kernel_.loops_with(Role::Depth)),
        intervals_(task_intervals(scope)) {
    std::vector<int> variables;
    for (const Loop& loop : depth_) variables.push_back(loop.variable);
    row_step_ = plan::terms_with(left_.offset, variables);
    panel_step_ = plan::terms_with(right_.offset, variables);
  }

  void run(Scope scope) {
    for (const Loop& loop : kernel_.loops_with(Role::Parallel)) {
      scope = scope.with(loop.variable, intervals_.at(loop.variable).begin);
    }
    const Interval& tiles = intervals_.at(tiles_.variable);
    const Interval& panels = intervals_.at(panels_.variable);
    const bool swapped = kernel_.tile.panels_inside;
    const Interval& outer = swapped ? tiles : panels;
    const Interval& inner = swapped ? panels : tiles;
    for_each_chunk(
        scope, depth_[0], {}, [&](Scope& chunk, const Interval& depth, const Values& none) {
          builder_.loop(outer.begin, outer.end, 1, [&](const Value& i) {
            builder_.loop(inner.begin, inner.end, 1, [&](const Value& j) {
              run_tile(chunk.with(panels_.variable, swapped ? j : i), swapped ? i : j, depth);
            });
          });
          return none;
        });
  }

  int64_t scratch_bytes() const {
    const int64_t tiles = is_chunked() ? tiles_.chunk * panels_.chunk : 1;
    return tiles * tile_elements() * size_in_bytes(left_.dtype);
  }

 private:
  bool is_chunked() const { return depth_[0].chunk > 0; }
  int64_t tile_elements() const { return kernel_.tile.heights.front() * width_; }

  void run_tile(Scope scope, const Value& tile, const Interval& depth) {
    const Value tile_in_block = tile - intervals_.at(tiles_.variable).begin;
    Pointer sums = builder_.scratch(left_.dtype, 0);
    if (is_chunked()) {
      const Value panel = scope.variable(panels_.variable) - intervals_.at(panels_.variable).begin;
      sums = sums + (panel * tiles_.chunk + tile_in_block) * tile_elements();
    }
    const Loop& row = kernel_.loop(Role::Row);
    const Interval rows = deal_rows(scope, row, tile);
    Tile work{{}, row_step_, panel_address(scope), panel_step_, depth_, depth};
    // A panel that is used once arrives faster by the processor's own prefetching.
    if (!kernel_.tile.panels_inside && tiles_.extent != 1)
      work.prefetches = {share_of_next_panel(scope, tile_in_block, depth)};
    builder_.loop(rows.begin, rows.end, 1, [&](const Value& number) {
      prefetch_epilogue(scope.with(row.variable, number), scope.variable(panels_.variable),
                        left_.dtype);
    });
    at_height(scope, rows, [&](Scope& inner, int height) {
      work.rows = row_addresses(inner, left_, row_step_, row, rows.begin, rows.end - 1, height);
      const Values start = builder_.branch(
          depth.begin > 0, [&] { return load_sums(sums, height); },
          [&] { return zero_sums(builder_, left_.dtype, height); });
      store_sums(sums, multiply(inner, work, start));
    });

    const auto for_each_row = [&](Scope& strip, const FinishRow& finish_row) {
      builder_.loop(rows.begin, rows.end, 1, [&](const Value& number) {
        finish_row(strip.with(row.variable, number), sums + (number - rows.begin) * width_);
      });
    };
    const Value is_last = is_chunked() ? equal(depth.end, scope.index(depth_[0].extent))
                                       : builder_.constant(Scalar::integer(DType::Bool, 1));
    builder_.when(is_last, [&] {
      finish_panel(scope, scope.variable(panels_.variable), left_.dtype, for_each_row);
    });
  }

  Pointer panel_address(Scope& scope) const {
    return scope.advance(scope.buffer(right_), right_.offset - panel_step_);
  }

  /// Each tile that uses a panel fetches its share of the piece of a panel that is needed next.
  Prefetch share_of_next_panel(Scope& scope, const Value& tile_in_block,
                               const Interval& depth) const {
    Extent inner = width_;
    for (size_t i = 1; i < depth_.size(); ++i) inner *= depth_[i].extent;
    const Value per_step = scope.index(inner);
    const Value panel_elements = scope.index(inner * depth_[0].extent);
    Value next = panel_elements;
    if (is_chunked()) {
      const Interval& panels = intervals_.at(panels_.variable);
      const Value panel = scope.variable(panels_.variable);
      const Value in_next_chunk = (panels.begin - panel) * panel_elements + depth.end * per_step;
      const Value after_last =
          select(depth.end < scope.index(depth_[0].extent), in_next_chunk, next);
      next = select(panel + 1 < panels.end, next + depth.begin * per_step, after_last);
    }
    const Value share = unsigned_div((depth.end - depth.begin) * per_step, tiles_.chunk);
    return {panel_address(scope) + (next + share * tile_in_block),
            static_cast<double>(width_) / static_cast<double>(tiles_.chunk)};
  }

  jit::Builder& builder_;
  const plan::Kernel& kernel_;
  const plan::Access& left_;
  const plan::Access& right_;
  int64_t width_;
  const Loop& tiles_;
  const Loop& panels_;
  std::vector<Loop> depth_;
  std::map<int, Interval> intervals_;
  Extent row_step_;
  Extent panel_step_;
};

}  // namespace

Extent emit_product(Scope& scope) {
  ProductEmitter emitter(scope);
  emitter.run(scope);
  return emitter.scratch_bytes();
}

}  // namespace vitrify::kernels

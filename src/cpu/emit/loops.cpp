// Maps, rows and windows.
//
// A *point* is one of the results in flight: one copy of the unrolled parallel loops. A *pass* is
// one run over the reduced loops. The vectors lie along a parallel loop or along a reduced one.
//
//   for each point of the task's share of the parallel loops
//     for each pass: fold the reductions whose operands the earlier passes have made known
//     store what belongs to the point
//     last pass: store what belongs to each element of the row
//
// A map is the case with no reduced loop, and so with no pass. A scatter is a map whose
// outermost loops may be serial.

#include <algorithm>

#include "codegen/arithmetic.h"
#include "codegen/elementwise.h"
#include "cpu/emit/iterate.h"
#include "cpu/emit/templates.h"

namespace vitrify::cpu {
namespace {

using codegen::Value;
using codegen::Values;

/// Every kept row gets room for the widest type.
constexpr int64_t kept_element_bytes = 8;

class LoopEmitter {
 public:
  LoopEmitter(BodyEmitter& emitter, const std::optional<Interval>& outermost)
      : builder_(emitter.builder()),
        kernel_(emitter.kernel()),
        lanes_(builder_.target().loop_lanes()),
        parallel_(kernel_.loops),
        reduced_(kernel_.loops_with(Role::Reduced)),
        passes_(kernel_.passes_before()),
        intervals_(task_intervals(emitter)),
        folds_lanes_(!reduced_.empty() && reduced_.back().vectorized) {
    parallel_.resize(parallel_.size() - reduced_.size());
    if (outermost) intervals_.at(parallel_.front().variable) = *outermost;
  }

  void run_parallel(BodyEmitter& emitter, size_t depth, const std::vector<Shift>& points) {
    if (depth == parallel_.size()) return finish_points(emitter, points);
    const ScheduledLoop& loop = parallel_[depth];
    iterate(emitter, loop, intervals_.at(loop.variable), lanes_, {},
            [&](BodyEmitter& inner, const std::vector<Shift>& copies, const Values& none) {
              run_parallel(inner, depth + 1, cross(points, copies));
              return none;
            });
  }

  Extent scratch_bytes() const {
    return kernel_.kept.empty() ? 0 : kept_row_bytes() * std::ssize(kernel_.kept);
  }

 private:
  /// The reductions of one pass. Each has accumulators for each point: several, to hide latency,
  /// where the lanes are folded too.
  struct Pass {
    std::vector<int> reductions;
    std::vector<Shift> points;
    size_t copies;

    size_t slot(size_t reduction, size_t point, size_t copy) const {
      return (reduction * points.size() + point) * copies + copy % copies;
    }
  };

  void finish_points(BodyEmitter& emitter, const std::vector<Shift>& points) {
    for (const ScheduledLoop& loop : parallel_) {
      const bool is_square = std::ssize(points) == lanes_ && !emitter.active();
      if (loop.transposed && is_square) emitter.load_squares(loop.variable);
      if (loop.prefetched) prefetch(emitter, loop, points);
    }
    stashed_.clear();
    for (int number = 1; number <= std::ranges::max(passes_); ++number) {
      Pass pass{{}, points, folds_lanes_ ? static_cast<size_t>(reduced_.back().unroll) : 1};
      for (int i = 0; i < std::ssize(kernel_.body); ++i) {
        if (kernel_.body[i].as<instruction::Reduce>() && passes_[i] == number) {
          pass.reductions.push_back(i);
        }
      }
      run_pass(emitter, pass);
    }

    std::vector<Store> row_stores;
    for (const Store& store : kernel_.stores) {
      const auto moves = [&](const ScheduledLoop& loop) {
        return store.access.offset.depends_on(loop.variable);
      };
      if (std::ranges::any_of(reduced_, moves)) {
        row_stores.push_back(store);
        continue;
      }
      for (const Shift& point : points) emitter.store(store, point);
    }
    if (row_stores.empty()) return;
    run_reduced(emitter, 0, nullptr, {},
                [&](BodyEmitter& inner, const std::vector<Shift>& copies, const Values& none) {
                  for (const Shift& shift : cross(points, copies)) {
                    fetch_kept(inner, shift);
                    for (const Store& store : row_stores) inner.store(store, shift);
                  }
                  return none;
                });
  }

  /// Of a window's taps, only the last is new to the cache.
  void prefetch(BodyEmitter emitter, const ScheduledLoop& ahead,
                const std::vector<Shift>& points) const {
    for (const ScheduledLoop& loop : reduced_)
      emitter = emitter.with(loop.variable, emitter.index(loop.extent - 1));
    for (const Access& access : kernel_.accesses()) {
      if (!access.offset.depends_on(ahead.variable)) continue;
      for (const Shift& shift : cross(points, {{{ahead.variable, 1}}})) {
        const codegen::Pointer line = emitter.advance(emitter.buffer(access), access.offset, shift);
        if (line.read_only) {
          builder_.prefetch(line, 1);
        } else {
          builder_.prefetch_to_write(line);
        }
      }
    }
  }

  void run_pass(BodyEmitter& emitter, const Pass& pass) {
    std::set<int> stashed_now;
    const auto trip = [&](BodyEmitter& inner, const std::vector<Shift>& copies, Values sums) {
      // Along a diagonal, the points and taps of a window share one load, which then dies.
      // Diagonals
      // that are a row of taps apart add to each sum once between them, so none waits for another.
      const std::vector<Shift> shifts = cross(pass.points, copies);
      std::vector<size_t> order(shifts.size());
      for (size_t i = 0; i < order.size(); ++i) order[i] = i;
      std::ranges::stable_sort(order, {}, [&](size_t i) {
        const size_t diagonal = i / copies.size() + i % copies.size();
        return std::pair(diagonal % copies.size(), diagonal);
      });
      for (const size_t i : order) {
        fetch_kept(inner, shifts[i]);
        for (size_t r = 0; r < pass.reductions.size(); ++r) {
          Value& sum = sums[pass.slot(r, i / copies.size(), i % copies.size())];
          const Value next = accumulate(inner, pass.reductions[r], shifts[i], sum);
          sum = folds_lanes_ ? inner.where_active(next, sum) : next;
        }
        stash_kept(inner, shifts[i], stashed_now);
      }
      return sums;
    };
    const Values sums = run_reduced(emitter, 0, &pass, identities(emitter, pass), trip);
    stashed_.merge(stashed_now);

    for (size_t r = 0; r < pass.reductions.size(); ++r) {
      const auto fold = [&](const Value& a, const Value& b) {
        return combine(pass.reductions[r], a, b);
      };
      for (size_t point = 0; point < pass.points.size(); ++point) {
        Value total = sums[pass.slot(r, point, 0)];
        for (size_t copy = 1; copy < pass.copies; ++copy)
          total = fold(total, sums[pass.slot(r, point, copy)]);
        emitter.provide(pass.reductions[r], folds_lanes_ ? fold_lanes(total, fold) : total,
                        pass.points[point]);
      }
    }
  }

  /// In a `pass`, each chunk of a loop is folded apart before it joins the carried values.
  Values run_reduced(BodyEmitter& emitter, size_t depth, const Pass* pass, const Values& carried,
                     const Trip& trip) {
    const ScheduledLoop& loop = reduced_[depth];
    const Trip deeper = [&](BodyEmitter& inner, const std::vector<Shift>& /*one*/,
                            const Values& now) {
      return run_reduced(inner, depth + 1, pass, now, trip);
    };
    const Trip& body = depth + 1 == reduced_.size() ? trip : deeper;
    if (pass == nullptr || loop.chunk == 0) {
      const auto [begin, end] = emitter.span_of(loop);
      return iterate(emitter, loop, {begin, end}, lanes_, carried, body);
    }
    return for_each_chunk(
        emitter, loop, carried, [&](BodyEmitter& inner, const Interval& part, Values totals) {
          const Values sums = iterate(inner, loop, part, lanes_, identities(inner, *pass), body);
          const size_t each = totals.size() / pass->reductions.size();
          for (size_t i = 0; i < totals.size(); ++i) {
            totals[i] = combine(pass->reductions[i / each], totals[i], sums[i]);
          }
          return totals;
        });
  }

  ElementOp function_of(int reduction) const {
    return kernel_.body[reduction].as<instruction::Reduce>()->function;
  }

  Values identities(const BodyEmitter& emitter, const Pass& pass) const {
    Values all;
    for (const int reduction : pass.reductions) {
      const Scalar start = identity(function_of(reduction), kernel_.body[reduction].dtype);
      all.insert(all.end(), pass.points.size() * pass.copies,
                 builder_.constant(start, folds_lanes_ ? lanes_ : emitter.lanes()));
    }
    return all;
  }

  Value combine(int reduction, const Value& a, const Value& b) const {
    // Magnitudes are ordered as their bits are, with NaN last, which spares a test for it.
    const auto* term = kernel_.body[kernel_.body[reduction].operands[0]].as<instruction::Apply>();
    if (function_of(reduction) == ElementOp::Max && a.dtype == DType::F32 && term &&
        term->function == ElementOp::Abs) {
      return bit_cast(codegen::max(bit_cast(a, DType::I32), bit_cast(b, DType::I32)), DType::F32);
    }
    return codegen::emit_elementwise(function_of(reduction), a.dtype, {a, b});
  }

  Value accumulate(BodyEmitter& emitter, int reduction, const Shift& shift,
                   const Value& sum) const {
    const int operand = kernel_.body[reduction].operands[0];
    if (function_of(reduction) == ElementOp::Add &&
        std::ranges::count(kernel_.kept, operand) == 0) {
      return emitter.add_to(sum, operand, shift);
    }
    return combine(reduction, sum, emitter.value(operand, shift));
  }

  Extent kept_row_bytes() const {
    return ceil_div(reduced_.back().extent, lanes_) * lanes_ * kept_element_bytes;
  }

  codegen::Pointer kept_address(BodyEmitter& emitter, int kept, const Shift& shift) const {
    const DType dtype = kernel_.body[kept].dtype;
    const int64_t row = std::ranges::find(kernel_.kept, kept) - kernel_.kept.begin();
    const Extent start = floor_div(kept_row_bytes() * row, size_in_bytes(dtype));
    return emitter.advance(builder_.scratch(dtype, 0), start + reduced_.back().index(), shift);
  }

  void fetch_kept(BodyEmitter& emitter, const Shift& shift) const {
    for (const int kept : stashed_) {
      emitter.provide(kept, builder_.load(kept_address(emitter, kept, shift), lanes_), shift);
    }
  }

  void stash_kept(BodyEmitter& emitter, const Shift& shift, std::set<int>& stashed_now) const {
    for (const int kept : kernel_.kept) {
      if (stashed_.contains(kept) || !emitter.has_value(kept, shift)) continue;
      builder_.store(kept_address(emitter, kept, shift), splat(emitter.value(kept, shift), lanes_));
      stashed_now.insert(kept);
    }
  }

  Builder& builder_;
  const ScheduledKernel& kernel_;
  int lanes_;
  std::vector<ScheduledLoop> parallel_;  ///< And the serial ones.
  std::vector<ScheduledLoop> reduced_;
  std::vector<int> passes_;
  std::map<int, Interval> intervals_;
  bool folds_lanes_;
  std::set<int> stashed_;  ///< The kept values that earlier passes have left in scratch memory.
};

}  // namespace

Extent emit_loops(BodyEmitter& emitter, const std::optional<Interval>& outermost) {
  LoopEmitter loops(emitter, outermost);
  loops.run_parallel(emitter, 0, {Shift()});
  return loops.scratch_bytes();
}

}  // namespace vitrify::cpu

// Maps, rows and scatters.
//
// A *point* is one trip of the parallel loops, and its *reducers* are the threads that share it. A
// *pass* is one run over the reduced loops. A thread's vector lies along one loop of either kind.
//
//   for each pass
//     each reducer folds every n-th trip of the reduced loops
//     the reducers exchange their results, by shuffles within a warp and shared memory beyond it
//   the first reducer stores what belongs to the point
//   last pass: store what belongs to each element of the row
//
// A short row is *held*: its trips are straight code, which loads once for all the passes.
//
// A map has no pass. A scatter is a map within serial loops, which each thread runs whole.

#include "codegen/elementwise.h"
#include "cuda/emit/templates.h"

namespace vitrify::cuda {
namespace {

using codegen::Value;
using codegen::Values;

class LoopEmitter {
 public:
  explicit LoopEmitter(const BodyEmitter& emitter)
      : builder_(emitter.builder()),
        kernel_(emitter.kernel()),
        schedule_(std::get<LoopsSchedule>(kernel_.schedule)),
        points_(kernel_.threads / schedule_.reducers),
        folds_vector_(kernel_.vector_loop().role == Role::Reduced) {
    const int inner = schedule_.reducers_inside ? schedule_.reducers : points_;
    point_ = unsigned_div(builder_.thread(), inner);
    reducer_ = builder_.thread() - point_ * inner;
    if (!schedule_.reducers_inside) std::swap(point_, reducer_);
    if (schedule_.reducers == 1) reducer_ = builder_.number(0);
  }

  void run(BodyEmitter emitter) {
    const Value count = emitter.index(kernel_.trips(Role::Parallel));
    const Value point = builder_.block() * points_ + builder_.to_index(point_);
    const Value is_real = point < count;
    if (schedule_.reducers > 1) {
      // A thread past the last point repeats it, since the others wait for it.
      return finish_point(at_trip(emitter, Role::Parallel, codegen::min(point, count - 1)),
                          is_real);
    }
    builder_.when(kernel_.halts ? is_real & ~builder_.is_halted() : is_real, [&] {
      const BodyEmitter own = at_trip(emitter, Role::Parallel, point);
      run_nested(own, kernel_.loops_with(Role::Serial), {},
                 [&](BodyEmitter& inner, const Values& none) {
                   finish_point(inner, has_valid_indices(inner));
                   return none;
                 });
    });
  }

 private:
  using Trip = std::function<Values(BodyEmitter&, const Values&)>;

  /// An update with a bad index is aimed at element 0, where it may meet another thread's.
  Value has_valid_indices(BodyEmitter& emitter) const {
    Value is_valid = builder_.constant(Scalar::integer(DType::Bool, 1));
    for (const Store& store : kernel_.stores) {
      for (const int bind : store.binds) {
        if (kernel_.width > 1 && emitter.depends_on(bind, kernel_.vector_variable)) continue;
        is_valid =
            is_valid & equal(emitter.value(bind), emitter.value(kernel_.body[bind].operands[0]));
      }
    }
    return is_valid;
  }

  Values run_nested(BodyEmitter emitter, std::span<const Loop> loops, const Values& carried,
                    const Trip& trip) {
    if (loops.empty()) return trip(emitter, carried);
    const Loop& loop = loops.front();
    const int step = loop.variable == kernel_.vector_variable ? kernel_.width : 1;
    const auto [begin, end] = emitter.span_of(loop);
    return builder_.loop(begin, end, step, carried, [&](const Value& position, const Values& now) {
      return run_nested(emitter.with(loop.variable, position), loops.subspan(1), now, trip);
    });
  }

  /// A trip past the row's end repeats the last.
  void hold_row(const BodyEmitter& emitter) {
    const int64_t trips = kernel_.trips(Role::Reduced).constant_term();
    for (int64_t first = 0; first < trips; first += schedule_.reducers) {
      Value position = builder_.to_index(reducer_) + first;
      Value is_real = builder_.constant(Scalar::integer(DType::Bool, 1));
      if (first + schedule_.reducers > trips) {
        is_real = position < trips;
        position = codegen::min(position, trips - 1);
      }
      load_ahead(held_.emplace_back(at_trip(emitter, Role::Reduced, position), is_real).first);
    }
  }

  /// This thread's share of the reduced loops.
  Values run_reduced(BodyEmitter& emitter, Values carried, const Trip& trip) {
    for (auto& [inner, is_real] : held_) {
      if (is_real.constant()) {
        carried = trip(inner, carried);
      } else if (BodyEmitter own = inner; carried.empty()) {
        builder_.when(is_real, [&] { trip(own, {}); });
      } else {
        const Values next = trip(inner, carried);
        for (size_t i = 0; i < next.size(); ++i) carried[i] = select(is_real, next[i], carried[i]);
      }
    }
    if (!held_.empty()) return carried;
    if (schedule_.reducers == 1)
      return run_nested(emitter, kernel_.loops_with(Role::Reduced), carried, trip);
    return builder_.loop(builder_.to_index(reducer_), emitter.index(kernel_.trips(Role::Reduced)),
                         schedule_.reducers, carried,
                         [&](const Value& position, const Values& now) {
                           BodyEmitter inner = at_trip(emitter, Role::Reduced, position);
                           return trip(inner, now);
                         });
  }

  void finish_point(BodyEmitter emitter, const Value& is_real) {
    expect(!kernel_.halts || schedule_.reducers == 1, "a kernel that may halt has no barrier");
    if (schedule_.holds_row) hold_row(emitter);
    const std::vector<int> passes = kernel_.passes_before();
    for (int number = 1; number <= std::ranges::max(passes); ++number) {
      std::vector<int> reductions;
      for (int i = 0; i < std::ssize(passes); ++i) {
        if (kernel_.body[i].as<instruction::Reduce>() && passes[i] == number)
          reductions.push_back(i);
      }
      run_pass(emitter, reductions);
    }

    std::vector<Store> point_stores;
    std::vector<Store> row_stores;
    for (const Store& store : kernel_.stores) {
      const auto moves = [&](const Loop& loop) {
        return store.access.offset.depends_on(loop.variable);
      };
      (std::ranges::any_of(kernel_.loops_with(Role::Reduced), moves) ? row_stores : point_stores)
          .push_back(store);
    }
    builder_.when(is_real & equal(reducer_, 0), [&] {
      BodyEmitter own = emitter;
      store_vectors(own, point_stores);
    });
    if (row_stores.empty()) return;
    builder_.when(is_real, [&] {
      BodyEmitter own = emitter;
      run_reduced(own, {}, [&](BodyEmitter& inner, const Values& none) {
        store_vectors(inner, row_stores);
        return none;
      });
    });
  }

  ElementOp function_of(int reduction) const {
    return kernel_.body[reduction].as<instruction::Reduce>()->function;
  }

  Value combine(int reduction, const Value& a, const Value& b) const {
    return codegen::emit_elementwise(function_of(reduction), a.dtype, {a, b});
  }

  /// Each reduction has a sum for each lane of the vector.
  void run_pass(BodyEmitter& emitter, const std::vector<int>& reductions) {
    const int width = kernel_.width;
    const auto lane_of = [&](size_t sum) {
      return codegen::Shift{{kernel_.vector_variable, sum % width}};
    };
    std::vector<int> terms;
    Values sums;
    for (const int reduction : reductions) {
      const Instruction& step = kernel_.body[reduction];
      terms.push_back(step.operands[0]);
      sums.insert(sums.end(), width,
                  builder_.constant(identity(function_of(reduction), step.dtype)));
    }
    sums = run_reduced(emitter, sums, [&](BodyEmitter& inner, Values now) {
      load_vectors(inner, terms);
      for (size_t i = 0; i < now.size(); ++i) {
        const int reduction = reductions[i / width];
        const int term = terms[i / width];
        now[i] = function_of(reduction) == ElementOp::Add
                     ? inner.add_to(now[i], term, lane_of(i))
                     : combine(reduction, now[i], inner.value(term, lane_of(i)));
      }
      return now;
    });
    for (size_t r = 0; r < reductions.size(); ++r) {
      const std::span lanes = std::span(sums).subspan(r * width, width);
      Values own(lanes.begin(), lanes.end());
      for (size_t half = own.size() / 2; folds_vector_ && half > 0; half /= 2) {
        for (size_t i = 0; i < half; ++i) own[i] = combine(reductions[r], own[i], own[i + half]);
        own.resize(half);
      }
      own = exchange(reductions[r], own);
      for (size_t lane = 0; lane < own.size(); ++lane) {
        emitter.provide(reductions[r], own[lane], lane_of(lane));
        for (auto& [inner, is_real] : held_) inner.provide(reductions[r], own[lane], lane_of(lane));
      }
    }
  }

  /// Folds each value over a point's reducers. They all get the same bits.
  Values exchange(int reduction, Values values) {
    const int in_warp = schedule_.reducers_inside ? std::min(schedule_.reducers, warp_size) : 1;
    for (Value& value : values) {
      for (int mask = in_warp / 2; mask > 0; mask /= 2) {
        const Value other = builder_.shuffle_xor(value, mask);
        if (function_of(reduction) == ElementOp::Add || function_of(reduction) == ElementOp::Mul) {
          value = combine(reduction, value, other);
          continue;
        }
        // The order decides between two zeros, so both partners take the same.
        const Value is_first = equal(reducer_ & mask, 0);
        value = combine(reduction, select(is_first, value, other), select(is_first, other, value));
      }
    }
    const int parts = schedule_.reducers / in_warp;
    if (parts == 1) return values;

    const DType dtype = values[0].dtype;
    const DType held = size_in_bytes(dtype) < 4 ? DType::I32 : dtype;
    const int exchanged_bytes = size_in_bytes(held);
    const int pitch = points_ * exchanged_bytes;
    const Value own =
        builder_.shared_memory(std::ssize(values) * parts * pitch) + point_ * exchanged_bytes;
    // An earlier exchange may still be reading.
    if (std::exchange(has_exchanged_, true)) builder_.barrier();
    builder_.when(equal(reducer_ & (in_warp - 1), 0), [&] {
      const Value part = own + unsigned_div(reducer_, in_warp) * pitch;
      for (int i = 0; const Value& value : values)
        builder_.store_shared({part, i++ * parts * pitch}, {convert(value, held)});
    });
    builder_.barrier();
    for (int i = 0; Value & value : values) {
      for (int part = 0; part < parts; ++part) {
        const Value next = convert(builder_.load_shared({own, i++ * pitch}, held, 1)[0], dtype);
        value = part == 0 ? next : combine(reduction, value, next);
      }
    }
    return values;
  }

  Builder& builder_;
  const ScheduledKernel& kernel_;
  const LoopsSchedule& schedule_;
  int points_;  ///< In a block.
  bool folds_vector_;
  // This thread's places in its block.
  Value point_;
  Value reducer_;
  bool has_exchanged_ = false;
  /// This thread's trips of a held row, and whether each is within it.
  std::vector<std::pair<BodyEmitter, Value>> held_;
};

}  // namespace

void emit_loops(const BodyEmitter& emitter) { LoopEmitter(emitter).run(emitter); }

}  // namespace vitrify::cuda

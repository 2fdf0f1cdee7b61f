#pragma once

#include <random>
#include <ranges>

#include "../graph/sketch.h"
#include "base/error.h"
#include "graph/rewrite.h"

namespace vitrify {

/// Draws a small graph of primitives, and sizes for its symbols.
class RandomGraph {
 public:
  /// Unless `is_strided`, its inputs and outputs are row-major, as those of a saved program are.
  explicit RandomGraph(int seed, bool is_strided = true) : random_(seed), is_strided_(is_strided) {
    for (int i = chance(40) ? 1 + below(2) : 0; i > 0; --i) {
      const int64_t hint = size();
      symbols_.push_back(g_.symbol(hint, std::min<int64_t>(below(3), hint),
                                   chance(20) ? hint + below(3) : INT64_MAX));
    }
    Shape shape;
    do {
      shape.resize(pick({1, 2, 2, 3, 3, 4, 4}));
      for (Extent& each : shape) each = extent();
    } while (g_.estimate(product(shape)) > most_elements / 4);
    values_.push_back(source(shape, chance(10) ? DType::F64 : DType::F32, 5));

    for (const size_t wanted = 3 + below(12); values_.size() < wanted;) {
      const Sketch before = g_;
      try {
        const Value next = extend(chance(70) ? values_.back() : any_value());
        require(g_.rank(next) <= 6 && fits(g_, g_.hints()), "too large");
        values_.push_back(next);
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::Invalid) throw;
        g_ = before;
      }
    }
    for (const Value value : values_) {
      if (value == values_.back() || chance(15)) g_.add_output(value, strides(g_.shape(value), 0));
    }
    for (int position = 0; position < std::ssize(g_.inputs()); ++position) {
      const Input& input = g_.inputs()[position];
      for (const Value value : std::views::reverse(values_)) {
        if (input.is_weight || g_[value].type != g_[input.value].type || !chance(30)) continue;
        g_.add_update(value, position);
        break;
      }
    }
    graph = prune(g_);
  }

  /// Whether `sizes` pass the checks, and keep the reference quick.
  static bool fits(const Graph& graph, const Integers& sizes) {
    const auto holds = [&](const auto& check) { return check.first.evaluate(sizes) >= 0; };
    return std::ranges::all_of(graph.checks(), holds) &&
           std::ranges::all_of(graph.values(), [&](Value value) {
             return product(graph.shape(value)).evaluate(sizes) <= most_elements;
           });
  }

  Integers draw_sizes() {
    Integers sizes;
    for (const Symbol& symbol : graph.symbols()) {
      sizes.push_back(
          std::clamp(chance(30) ? below(2) : size(), symbol.range.low, symbol.range.high));
    }
    return sizes;
  }

  Graph graph;

 private:
  static constexpr int64_t most_elements = 20000;

  int below(size_t limit) { return static_cast<int>(random_() % limit); }
  bool chance(int percent) { return below(100) < percent; }
  template <typename T>
  T pick(std::initializer_list<T> items) {
    return items.begin()[below(items.size())];
  }
  int64_t size() {
    return chance(4) ? pick({130, 300, 1100})
                     : pick({1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 24, 33, 50, 67});
  }
  Extent extent() {
    if (!symbols_.empty() && chance(35)) return symbols_[below(symbols_.size())];
    return chance(1) ? 0 : size();
  }
  Value any_value() { return values_[below(values_.size())]; }

  Axes shuffled_axes(int rank) {
    Axes order = build::all_axes(rank);
    for (int i = rank; i > 1; --i) std::swap(order[i - 1], order[below(i)]);
    return order;
  }

  Axes some_axes(int rank) {
    Axes axes = shuffled_axes(rank);
    axes.resize(chance(60) ? 1 : 1 + below(rank));
    return axes;
  }

  Shape strides(const Shape& shape, int gap_percent) {
    if (!is_strided_ || chance(70)) return row_major_strides(shape);
    Shape result(shape.size());
    Extent stride = 1;
    for (const int axis : shuffled_axes(static_cast<int>(shape.size()))) {
      result[axis] = stride *= chance(gap_percent) ? 2 : 1;
      stride *= shape[axis];
    }
    return result;
  }

  Value source(const Shape& shape, DType dtype, int weight_percent = 50) {
    return g_.add_input({dtype, shape}, strides(shape, 15), chance(weight_percent));
  }

  /// An old value of this shape if there is one, or a new one.
  Value operand(const Shape& shape, DType dtype) {
    for (int attempt = 0; attempt < 4; ++attempt) {
      const Value old = any_value();
      if (g_.shape(old) == shape && g_.dtype(old) == dtype) return old;
    }
    return source(shape, dtype);
  }

  Value broadcast_operand(const Shape& shape, DType dtype) {
    Shape small = shape;
    if (chance(50)) std::ranges::replace_if(small, [&](const Extent&) { return chance(50); }, 1);
    return build::broadcast(g_, operand(small, dtype), shape);
  }

  Value extend(Value x) {
    switch (below(14)) {
      case 0:
      case 1:
      case 2: return view(x);
      case 3:
      case 4: return elementwise(x);
      case 5: return reduction(x);
      case 6: return assembly(x);
      case 7: return chance(50) ? gather(x) : attention(x);
      case 8: return matmul(x);
      case 9: return scatter(x);
      case 10: return chance(70) ? assign(x) : sort(x);
      case 11: return branch(x);
      case 12: return loop(x);
      default: return convolution(x);
    }
  }

  Value view(Value x) {
    Shape shape = g_.shape(x);
    const int axis = below(shape.size());
    switch (below(8)) {
      case 0:
      case 1: return g_.permute(x, shuffled_axes(g_.rank(x)));
      case 2: {
        const int64_t step = pick({1, 1, 2, 3, -1, -2});
        const int skipped = below(3);
        const Extent length = ceil_div(shape[axis] - skipped - below(2), std::abs(step));
        return build::slice(g_, x, axis, step > 0 ? skipped : shape[axis] - 1 - skipped, length,
                            step);
      }
      case 3: return g_.add(op::Extend{axis, below(3), below(3)}, {x});
      case 4: return g_.add(op::Unfold{axis, 1 + below(3), 1 + below(3), 1 + below(2)}, {x});
      case 5:
        shape.insert(shape.begin() + axis, 1);
        x = g_.reshape(x, shape);
        shape[axis] = extent();
        return build::broadcast(g_, x, shape);
      default: break;
    }
    if (axis + 1 < g_.rank(x) && chance(75)) {
      shape[axis] *= shape[axis + 1];
      shape.erase(shape.begin() + axis + 1);
    }
    const Extent factor = chance(50) ? Extent(2 + below(3)) : extent();
    if (const std::optional<Extent> rest = divide_exactly(shape[axis], factor)) {
      shape[axis] = *rest;
      shape.insert(shape.begin() + axis + below(2), factor);
    }
    return g_.reshape(x, shape);
  }

  Value elementwise(Value x) {
    if (chance(25)) return g_.tanh(x);
    if (chance(10)) return g_.cast(x, pick({DType::F32, DType::F64}));
    const ElementOp function =
        pick({ElementOp::Add, ElementOp::Sub, ElementOp::Mul, ElementOp::Max});
    return g_.map(function, {x, broadcast_operand(g_.shape(x), g_.dtype(x))});
  }

  Value reduction(Value x) {
    if (chance(20)) return g_.softmax(x, below(g_.rank(x)));
    const ElementOp function = pick({ElementOp::Add, ElementOp::Add, ElementOp::Max});
    const Value folded = build::reduce(g_, function, x, some_axes(g_.rank(x)));
    return chance(50) ? folded : g_.map(ElementOp::Sub, {x, folded});
  }

  Value assembly(Value x) {
    Shape shape = g_.shape(x);
    if (chance(40)) {
      Shape before = shape;
      for (Extent& amount : before) amount = pick({0, 0, 1, 2});
      for (Extent& amount : shape) amount = chance(10) ? extent() : pick({0, 0, 1, 2});
      return build::pad(g_, x, before, shape, Scalar::real(g_.dtype(x), 0.5));
    }
    const int axis = below(shape.size());
    Values parts{x};
    for (int i = below(2); i < 2; ++i) {
      if (chance(40)) shape[axis] = extent();
      const Value part = operand(shape, g_.dtype(x));
      parts.insert(parts.begin() + below(2), chance(30) ? g_.tanh(part) : part);
    }
    return build::concat(g_, parts, axis);
  }

  Value gather(Value x) {
    Shape shape = g_.shape(x);
    Axes from = build::all_axes(g_.rank(x));
    const Axes indexed = some_axes(g_.rank(x));
    for (const int axis : indexed) {
      g_.require_less_equal(3, shape[axis], "the indices of a trial");
      shape[axis] = extent();
      from[axis] = op::Gather::indexed;
    }
    Values operands{x};
    while (operands.size() <= indexed.size()) {
      operands.push_back(broadcast_operand(shape, DType::I64));
    }
    return g_.add(op::Gather{from}, operands);
  }

  Value scatter(Value x) {
    Shape shape = g_.shape(x);
    Axes from = build::all_axes(g_.rank(x));
    const Axes indexed = some_axes(g_.rank(x));
    for (const int axis : indexed) {
      g_.require_less_equal(3, shape[axis], "the indices of a trial");
      if (chance(70)) shape[axis] = extent();
      from[axis] = op::Gather::indexed;
    }
    Values operands{broadcast_operand(shape, g_.dtype(x))};
    while (operands.size() <= indexed.size())
      operands.push_back(broadcast_operand(shape, DType::I64));
    return build::scatter(
        g_, x, from, operands,
        pick<std::optional<ElementOp>>({std::nullopt, ElementOp::Add, ElementOp::Max}));
  }

  /// Replaces a slice, with something new or with a function of what is there.
  Value assign(Value x) {
    const int axis = below(g_.rank(x));
    const int64_t step = pick({1, 1, 2});
    const int start = below(3);
    const Extent length = chance(30) ? 1 : ceil_div(g_.shape(x)[axis] - 2, step);
    Value part = build::slice(g_, x, axis, chance(70) ? start : below(3), length, step);
    const Shape shape = g_.shape(part);
    if (length == 1 && shape.size() > 1) {
      Shape without_axis = shape;
      without_axis.erase(without_axis.begin() + axis);
      part = g_.reshape(part, without_axis);
    }
    switch (below(5)) {
      case 0: part = operand(g_.shape(part), g_.dtype(x)); break;
      case 1: part = g_.tanh(part); break;
      case 2: part = scatter(part); break;
      case 3: part = assign(part); break;
      default: break;
    }
    return build::update_slice(g_, x, g_.reshape(part, shape), axis, start, step);
  }

  /// The sorted values, which rounding cannot change by much, as it can their positions.
  Value sort(Value x) {
    const int axis = below(g_.rank(x));
    const auto order = pick({op::Sort::Order::Stable, op::Sort::Order::Sorted});
    const Extent count = chance(50) ? g_.shape(x)[axis] : 1 + below(3);
    Axes from = build::all_axes(g_.rank(x));
    from[axis] = op::Gather::indexed;
    return g_.add(op::Gather{from}, {x, g_.add(op::Sort{axis, count, chance(50), order}, {x})});
  }

  /// Something of the type of `x`, whose magnitude is kept within what the trial can see.
  Value alike(Value x) {
    const Value made = g_.tanh(extend(x));
    const Value sum =
        g_.cast(g_.reshape(g_.sum(made, build::all_axes(g_.rank(made))), {}), g_.dtype(x));
    if (g_[made].type == g_[x].type) return made;
    return chance(50) ? assign(x)
                      : g_.plus(x, g_.times(sum, build::constant(g_, g_.dtype(x), 1.0 / 1024)));
  }

  Value branch(Value x) {
    const Value condition = g_.map(ElementOp::Less, {source({}, DType::I64), g_.integer(1)});
    const Values then{alike(x), x};
    const Values items =
        build::branch(g_, condition, values_, then, {chance(30) ? x : alike(x), alike(x)});
    return chance(50) ? items[0] : g_.plus(items[0], items[1]);
  }

  Value loop(Value x) {
    const Values items =
        g_.repeat(source({}, DType::I64), {x, operand(g_.shape(x), g_.dtype(x))}, values_,
                  [&](Value /*counter*/, const Values& now) -> Values {
                    const Value next = chance(30) ? assign(now[0]) : alike(now[0]);
                    return chance(50) ? Values{now[1], next} : Values{next, now[below(2)]};
                  });
    return chance(50) ? items[0] : g_.plus(items[0], items[1]);
  }

  /// The shape of `x` with other sizes for its last two axes.
  Shape matrices(Value x, const Extent& rows, const Extent& columns) const {
    Shape shape = g_.shape(x);
    shape.end()[-2] = rows;
    shape.back() = columns;
    return shape;
  }

  Value matmul(Value x) {
    require(g_.rank(x) >= 2, "no matrix");
    const Shape shape = g_.shape(x);
    const Extent other = extent();
    if (chance(15)) return g_.matmul(x, g_.transpose(operand(shape, g_.dtype(x))));
    if (chance(25)) {
      return g_.matmul(broadcast_operand(matrices(x, other, shape.end()[-2]), g_.dtype(x)), x);
    }
    Values operands{x, broadcast_operand(matrices(x, shape.back(), other), g_.dtype(x))};
    if (chance(50)) operands.push_back(source({other}, g_.dtype(x), 80));
    return g_.add(op::Matmul{}, operands);
  }

  Value attention(Value x) {
    require(g_.rank(x) >= 2, "no matrix");
    const Shape shape = g_.shape(x);
    const DType dtype = g_.dtype(x);
    const Extent keys = chance(50) ? shape.end()[-2] : extent();
    require(g_.estimate(product(shape) * keys) < 50 * most_elements, "too slow");
    Values operands{x, operand(matrices(x, keys, shape.back()), dtype),
                    operand(matrices(x, keys, chance(50) ? shape.back() : extent()), dtype)};
    if (chance(40))
      operands.push_back(broadcast_operand(matrices(x, shape.end()[-2], keys), dtype));
    return g_.add(op::Attention{Scalar::real(dtype, 0.125), chance(30)}, operands);
  }

  Value convolution(Value x) {
    require(g_.rank(x) >= 3 && g_.rank(x) <= 5, "no image");
    const int64_t channels = g_.shape(x)[1].constant().value_or(0);
    require(channels > 0 && channels < 100, "unsuitable channels");
    const int64_t groups = pick<int64_t>({1, 1, channels, 2});
    return g_.convolve(x, {groups * (groups == 1 ? size() : pick({1, 1, 3})), pick({1, 2, 3, 3}),
                           pick({1, 1, 2}), below(3), pick({1, 1, 1, 2}), groups});
  }

  std::mt19937 random_;
  bool is_strided_;
  Sketch g_;
  Shape symbols_;
  Values values_;
};

}  // namespace vitrify

#include "reference.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace vitrify::reference {
namespace {

int64_t position(const Array& array, const Integers& index) {
  const int64_t* sizes = array.shape.data();
  const int64_t* entries = index.data();
  int64_t flat = 0;
  for (size_t axis = 0, rank = index.size(); axis < rank; ++axis) {
    expect(entries[axis] >= 0 && entries[axis] < sizes[axis], "the reference stays in bounds");
    flat = flat * sizes[axis] + entries[axis];
  }
  return flat;
}

double at(const Array& array, const Integers& index) {
  return array.elements[position(array, index)];
}

double apply(ElementOp function, double a, double b, double c = 0) {
  const bool has_nan = std::isnan(a) || std::isnan(b);
  switch (function) {
    case ElementOp::Cast: return a;
    case ElementOp::Select: return a != 0 ? b : c;
    case ElementOp::Neg: return -a;
    case ElementOp::Abs: return std::abs(a);
    case ElementOp::Add: return a + b;
    case ElementOp::Sub: return a - b;
    case ElementOp::Mul: return a * b;
    case ElementOp::Div: return a / b;
    case ElementOp::Max: return has_nan ? NAN : std::max(a, b);
    case ElementOp::Min: return has_nan ? NAN : std::min(a, b);
    case ElementOp::Less: return a < b ? 1 : 0;
    case ElementOp::Exp: return std::exp(a);
    case ElementOp::Tanh: return std::tanh(a);
    default: fail(ErrorKind::Unsupported, "the reference lacks {}", info(function).name);
  }
}

/// Each operation fills `out`, which has its shape and holds zeros.
struct Evaluator {
  const Integers& sizes;
  const std::vector<Array>& inputs;
  std::vector<const Array*> in;
  Array& out;

  int64_t number(const Extent& extent) const { return extent.evaluate(sizes); }

  /// `element` may change the index that it is given.
  void fill(const std::function<double(Integers&)>& element) const {
    double* next = out.elements.data();
    Integers copy;
    for_each_index(out.shape, [&](const Integers& index) { *next++ = element(copy = index); });
  }

  void view(const std::function<void(Integers&)>& to_source) const {
    fill([&](Integers& index) {
      to_source(index);
      return at(*in[0], index);
    });
  }

  void operator()(const op::Input& input) const { out = inputs.at(input.position); }
  void operator()(const op::Constant& constant) const {
    out.elements[0] = constant.value.as_real();
  }
  void operator()(const op::Size& size) const {
    out.elements[0] = static_cast<double>(number(size.value));
  }
  void operator()(const op::Iota& /*iota*/) const {
    fill([](Integers& index) { return static_cast<double>(index[0]); });
  }
  void operator()(const op::Reshape& /*reshape*/) const { out.elements = in[0]->elements; }

  void operator()(const op::Map& map) const {
    const double* a = in.front()->elements.data();
    const double* b = in[in.size() / 2]->elements.data();
    const double* c = in.back()->elements.data();
    for (double& element : out.elements) element = apply(map.function, *a++, *b++, *c++);
  }

  void operator()(const op::Permute& permute) const {
    Integers source(out.shape.size());
    fill([&](Integers& index) {
      for (size_t axis = 0; axis < index.size(); ++axis) source[permute.order[axis]] = index[axis];
      return at(*in[0], source);
    });
  }

  void operator()(const op::Broadcast& /*broadcast*/) const {
    view([&](Integers& index) {
      for (size_t axis = 0; axis < index.size(); ++axis) index[axis] %= in[0]->shape[axis];
    });
  }

  void operator()(const op::Slice& slice) const {
    const int64_t start = number(slice.start);
    view([&](Integers& index) { index[slice.axis] = start + index[slice.axis] * slice.step; });
  }

  void operator()(const op::Extend& extend) const {
    const int64_t before = number(extend.before);
    const int64_t last = in[0]->shape[extend.axis] - 1;
    view([&](Integers& index) {
      index[extend.axis] = std::clamp<int64_t>(index[extend.axis] - before, 0, last);
    });
  }

  void operator()(const op::Unfold& unfold) const {
    const int64_t stride = number(unfold.stride);
    view([&](Integers& index) {
      index[unfold.axis] = index[unfold.axis] * stride + index.back() * unfold.dilation;
      index.pop_back();
    });
  }

  /// Copies `part` to where its first element lies at `corner`.
  void paste(const Array& part, const Integers& corner) const {
    const double* next = part.elements.data();
    Integers to = corner;
    for_each_index(part.shape, [&](const Integers& index) {
      for (size_t axis = 0; axis < to.size(); ++axis) to[axis] = corner[axis] + index[axis];
      out.elements[position(out, to)] = *next++;
    });
  }

  void operator()(const op::Pad& pad) const {
    std::ranges::fill(out.elements, pad.fill.as_real());
    paste(*in[0], evaluate(pad.before, sizes));
  }

  void operator()(const op::Concat& concat) const {
    Integers corner(out.shape.size());
    for (const Array* part : in) {
      paste(*part, corner);
      corner[concat.axis] += part->shape[concat.axis];
    }
  }

  void operator()(const op::Gather& gather) const {
    Integers source;
    fill([&](Integers& index) {
      source.clear();
      for (int next = 1; const int from : gather.from) {
        source.push_back(from == op::Gather::indexed ? std::llround(at(*in[next++], index))
                                                     : index[from]);
      }
      return at(*in[0], source);
    });
  }

  void operator()(const op::Scatter& scatter) const {
    out = *in[0];
    const Integers starts = evaluate(scatter.starts, sizes);
    Integers to(starts.size());
    for_each_index(in[1]->shape, [&](const Integers& index) {
      for (size_t axis = 0, next = 2; axis < to.size(); ++axis) {
        const int from = scatter.from[axis];
        to[axis] = from == op::Gather::indexed ? std::llround(at(*in[next++], index))
                                               : starts[axis] + index[from] * scatter.steps[axis];
      }
      double& element = out.elements[position(out, to)];
      element = scatter.function ? apply(*scatter.function, element, at(*in[1], index))
                                 : at(*in[1], index);
    });
  }

  void operator()(const op::Sort& sort) const {
    Integers rows = out.shape;
    rows[sort.axis] = 1;
    for_each_index(rows, [&](Integers index) {
      std::vector<std::tuple<bool, double, int64_t>> row;
      for (int64_t& i = index[sort.axis]; i < in[0]->shape[sort.axis]; ++i) {
        const double key = at(*in[0], index);
        row.emplace_back(std::isnan(key) != sort.descending,
                         std::isnan(key)   ? 0
                         : sort.descending ? -key
                                           : key,
                         i);
      }
      std::ranges::sort(row);
      for (int64_t& i = index[sort.axis] = 0; i < out.shape[sort.axis]; ++i) {
        out.elements[position(out, index)] = static_cast<double>(std::get<2>(row[i]));
      }
    });
  }

  std::vector<Array> operands_from(size_t first) const {
    std::vector<Array> arrays;
    for (const Array* array : std::span(in).subspan(first)) arrays.push_back(*array);
    return arrays;
  }

  std::vector<Array> results(const Region& region, const std::vector<Array>& operands) const {
    const std::vector<Array> values = interpret(*region, sizes, operands);
    std::vector<Array> arrays;
    for (const Output& output : region->outputs()) arrays.push_back(values[output.value.index]);
    return arrays;
  }

  void operator()(const op::Parameter& /*parameter*/) const {}
  void operator()(const op::Item& item) const { out = in[0]->items[item.position]; }

  void operator()(const op::Branch& branch) const {
    out.items = results(in[0]->elements[0] != 0 ? branch.then : branch.otherwise, operands_from(1));
  }

  void operator()(const op::Loop& loop) const {
    out.items = operands_from(0);
    while (out.items[0].elements[0] != 0)
      std::ranges::copy(results(loop.body, out.items), out.items.begin());
  }

  void operator()(const op::Decode& decode) const {
    fill([&](Integers& index) {
      const double number = value_of(info(decode.format), std::llround(at(*in[0], index)));
      return (number - static_cast<double>(decode.zero)) * at(*in[1], index) +
             (in.size() > 2 ? at(*in[2], index) : 0);
    });
  }

  void operator()(const op::Spread& /*spread*/) const {
    for_each_index(in[0]->shape, [&](const Integers& index) {
      Integers to = index;
      to.end()[-2] = index.end()[-2] / 2 * 4 + std::llround(at(*in[1], index));
      out.elements[position(out, to)] = at(*in[0], index);
    });
  }

  void operator()(const op::Reduce& reduce) const {
    std::ranges::fill(out.elements, identity(reduce.function, DType::F64).as_real());
    const double* next = in[0]->elements.data();
    Integers to;
    for_each_index(in[0]->shape, [&](const Integers& index) {
      to = index;
      for (const int axis : reduce.axes) to[axis] = 0;
      double& total = out.elements[position(out, to)];
      total = apply(reduce.function, total, *next++);
    });
  }

  void operator()(const op::ReduceRanges& reduce) const {
    fill([&](Integers index) {
      const auto end = [&, number = index[reduce.axis]](const Array* ends) {
        return std::clamp<int64_t>(std::llround(ends->elements[number]), 0,
                                   in[0]->shape[reduce.axis]);
      };
      double total = identity(reduce.function, DType::F64).as_real();
      for (int64_t& i = index[reduce.axis] = end(in[1]); i < end(in[2]); ++i) {
        total = apply(reduce.function, total, at(*in[0], index));
      }
      return total;
    });
  }

  void operator()(const op::Matmul& /*matmul*/) const {
    const int64_t rows = out.shape.end()[-2];
    const int64_t columns = out.shape.back();
    const int64_t depth = in[0]->shape.back();
    for (int64_t i = 0; i < std::ssize(out.elements); ++i) {
      const double* left = in[0]->elements.data() + i / columns * depth;
      const double* right = in[1]->elements.data() + i / columns / rows * depth * columns;
      double sum = in.size() > 2 ? in[2]->elements[i % columns] : 0;
      for (int64_t k = 0; k < depth; ++k) sum += left[k] * right[k * columns + i % columns];
      out.elements[i] = sum;
    }
  }

  void operator()(const op::Convolution& convolution) const {
    const Array& image = *in[0];
    const Array& weights = *in[1];
    const Integers taps(weights.shape.begin() + 2, weights.shape.end());
    const int64_t tap_count = count_elements(taps);
    const int64_t pixels = count_elements({image.shape.begin() + 2, image.shape.end()});
    const int64_t channels = weights.shape[1];
    fill([&](Integers& index) {
      const int64_t group = index[1] / (weights.shape[0] / convolution.groups);
      const double* planes =
          image.elements.data() + (index[0] * image.shape[1] + group * channels) * pixels;
      const double* next = weights.elements.data() + index[1] * channels * tap_count;
      double sum = in.size() > 2 ? in[2]->elements[index[1]] : 0;
      for_each_index(taps, [&](const Integers& tap) {
        const double* weight = next++;
        int64_t pixel = 0;
        for (size_t i = 0; i < tap.size(); ++i) {
          const int64_t x = index[i + 2] * convolution.strides[i] +
                            tap[i] * convolution.dilations[i] - convolution.before[i];
          if (x < 0 || x >= image.shape[i + 2]) return;
          pixel = pixel * image.shape[i + 2] + x;
        }
        for (int64_t c = 0; c < channels; ++c) {
          sum += planes[c * pixels + pixel] * weight[c * tap_count];
        }
      });
      return sum;
    });
  }

  void operator()(const op::Attention& attention) const {
    const int64_t queries = out.shape.end()[-2];
    const int64_t columns = out.shape.back();
    const int64_t keys = in[1]->shape.end()[-2];
    const int64_t depth = in[1]->shape.back();
    for (int64_t row = 0; row * columns < std::ssize(out.elements); ++row) {
      const int64_t first_key = row / queries * keys;
      std::vector<double> scores(attention.causal ? std::min(keys, row % queries + 1) : keys);
      double most = -INFINITY;
      for (int64_t key = 0; key < std::ssize(scores); ++key) {
        const double* q = in[0]->elements.data() + row * depth;
        const double* k = in[1]->elements.data() + (first_key + key) * depth;
        double score = 0;
        for (int64_t i = 0; i < depth; ++i) score += q[i] * k[i];
        scores[key] = score * attention.scale.as_real() +
                      (in.size() > 3 ? in[3]->elements[row * keys + key] : 0);
        most = apply(ElementOp::Max, most, scores[key]);
      }
      if (most == -INFINITY) continue;
      double total = 0;
      for (double& score : scores) total += score = std::exp(score - most);
      const double* value = in[2]->elements.data() + first_key * columns;
      double* result = out.elements.data() + row * columns;
      for (const double score : scores) {
        for (int64_t i = 0; i < columns; ++i) result[i] += score / total * *value++;
      }
    }
  }

  void operator()(const auto& other) const {
    fail(ErrorKind::Unsupported, "the reference lacks {}", other.name);
  }
};

}  // namespace

double value_of(const FormatInfo& format, int64_t code) {
  if (format.is_integer()) return static_cast<double>(code);
  const int64_t one = int64_t{1} << format.fraction_bits();
  const auto exponent = static_cast<int>(code / one % (1 << format.exponent_bits));
  const double magnitude =
      std::ldexp(code % one + (exponent > 0 ? one : 0),
                 std::max(exponent, 1) - format.bias() - format.fraction_bits());
  return code >> (format.bits - 1) == 0 ? magnitude : -magnitude;
}

Integers evaluate(const Shape& shape, const Integers& sizes) {
  Integers numbers;
  for (const Extent& extent : shape) numbers.push_back(extent.evaluate(sizes));
  return numbers;
}

int64_t count_elements(const Integers& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

void for_each_index(const Integers& shape, const std::function<void(const Integers&)>& visit) {
  Integers index(shape.size());
  for (int64_t left = count_elements(shape); left > 0; --left) {
    visit(index);
    for (size_t axis = shape.size(); axis-- > 0;) {
      if (++index[axis] < shape[axis]) break;
      index[axis] = 0;
    }
  }
}

std::vector<Array> interpret(const Graph& graph, const Integers& sizes,
                             const std::vector<Array>& inputs) {
  std::vector<Array> arrays(graph.size());
  for (const Value value : graph.values()) {
    Array& out = arrays[value.index];
    out.shape = evaluate(graph.shape(value), sizes);
    out.elements.resize(count_elements(out.shape));
    Evaluator evaluator{sizes, inputs, {}, out};
    for (const Value operand : graph[value].operands) {
      evaluator.in.push_back(&arrays[operand.index]);
    }
    std::visit(evaluator, graph[value].operation);
  }
  return arrays;
}

}  // namespace vitrify::reference

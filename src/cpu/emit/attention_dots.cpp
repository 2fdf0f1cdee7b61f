#include "cpu/emit/attention_dots.h"

#include <limits>

#include "codegen/arithmetic.h"
#include "codegen/math.h"

namespace vitrify::cpu {
namespace {

using codegen::Pointer;
using codegen::Value;
using codegen::Values;

/// Adding it rounds a small float to an integer, which is left in the low bits of the sum.
constexpr double rounder = 0x1p23;

}  // namespace

std::optional<Packing> AttentionDots::packing_of(const ScheduledKernel& kernel,
                                                 const Target& target) {
  const DType keys = kernel.operands[1].dtype;
  return size_in_bytes(keys) < 4 ? std::optional(packing_for_dot(target, keys)) : std::nullopt;
}

AttentionDots::AttentionDots(const BodyEmitter& emitter, const TileShape& shape)
    : builder_(emitter.builder()),
      kernel_(emitter.kernel()),
      packing_(packing_of(kernel_, builder_.target()).value()),
      shape_(shape),
      lanes_(builder_.target().loop_lanes()),
      width_(int64_t{shape.vectors} * lanes_) {}

ScheduledLoop AttentionDots::query_words() const {
  ScheduledLoop words = kernel_.loop(Role::Depth);
  words.extent = floor_div(words.extent, packing_.slice_depth());
  return words;
}

Value AttentionDots::load_query(BodyEmitter& emitter) const {
  const Access& matrix = kernel_.operands[0];
  const int word = kernel_.loop(Role::Depth).variable;
  Pointer row = emitter.advance(emitter.buffer(matrix), matrix.offset.substitute(word, 0));
  row.dtype = DType::I32;
  return bit_cast(builder_.load(row + emitter.variable(word), lanes_, emitter.active()),
                  DType::F32);
}

ScheduledLoop AttentionDots::in_steps(const ScheduledLoop& along) const {
  const int64_t multiple = attention_padding(packing_).depth;
  const int64_t steps = multiple / packing_.step_depth();
  ScheduledLoop loop{{along.variable, ceil_div(along.extent, multiple) * steps, Role::Depth}};
  loop.unroll = static_cast<int>(steps);
  return loop;
}

Value AttentionDots::padded_end(const Interval& keys) const {
  const int64_t multiple = attention_padding(packing_).depth;
  return unsigned_div(keys.end + (multiple - 1), multiple) * multiple;
}

/// They start where the block's scores do, and take less room.
Pointer AttentionDots::probabilities(const Interval& keys, const Pointer& scores) const {
  Pointer words = scores + (keys.begin - unsigned_div(keys.begin, packing_.slice_depth())) * width_;
  words.dtype = DType::I32;
  return words;
}

void AttentionDots::multiply_rows(const BodyEmitter& emitter, int operand,
                                  const ScheduledLoop& rows, const Interval& interval,
                                  const ScheduledLoop& depth, const Interval& steps,
                                  const Pointer& panel, const TakeRow& take) const {
  const Access& matrix = kernel_.operands[operand];
  Packing packing = packing_;
  packing.dot = matrix.dtype;
  const Panel words{
      {panel, depth.index() * (packing.slices() * width_)}, packing, {}, false, width_};
  builder_.loop(interval.begin, interval.end, shape_.height, [&](const Value& first) {
    BodyEmitter inner = emitter;
    const Microkernel tile{
        .rows =
            row_addresses(inner, matrix, terms_with(matrix.offset, {depth.variable}), rows, first,
                          interval.end - 1, packing.unit == Unit::Tiles ? 1 : shape_.height),
        .row_step = depth.index() * packing.step_depth(),
        .panel = words,
        .depth = {&depth, 1},
        .outer_depth = steps,
        .row_stride = stride_along(matrix.offset, rows.variable).value()};
    multiply_by_rows(inner, tile, shape_, packing.sum_dtype(matrix.dtype),
                     [&](const Value& row, Values sums) {
                       for (Value& sum : sums) sum = convert(sum, DType::F32);
                       take(first + row, sums);
                     });
  });
}

void AttentionDots::multiply_keys(const BodyEmitter& emitter, const Interval& keys,
                                  const Pointer& queries, const Pointer& scores) const {
  const ScheduledLoop depth = in_steps(kernel_.loop(Role::Depth));
  Pointer panel = queries;
  panel.dtype = DType::I32;
  multiply_rows(
      emitter, 1, kernel_.loop(Role::Key), keys, depth,
      {builder_.index(0), BodyEmitter(emitter).index(depth.extent)}, panel,
      [&](const Value& key, const Values& row) { store_sums(scores + key * width_, row); });
}

Values AttentionDots::weigh(const Interval& keys, const Pointer& scores,
                            const Values& shifts) const {
  const Value end = padded_end(keys);
  const Value hidden =
      builder_.constant(Scalar::real(DType::F32, -std::numeric_limits<double>::infinity()), lanes_);
  builder_.loop(keys.end, end, 1, [&](const Value& key) {
    store_sums(scores + key * width_, Values(shape_.vectors, hidden));
  });

  const int count = packing_.slice_depth();
  const DType element = packing_.dot.value();
  // Where the keys can be unsigned, so can the probabilities.
  const double highest = element == DType::U8 ? UINT8_MAX : INT8_MAX;
  const auto weigh_word = [&](const Value& first, Values totals) {
    Values words(shape_.vectors);
    for (int i = 0; i < count; ++i) {
      const Values row = load_sums(scores + (first + i) * width_, shape_.vectors);
      for (int v = 0; v < shape_.vectors; ++v) {
        const Value weight = codegen::exp_of_nonpositive(row[v] - shifts[v]);
        Value field;
        if (is_float(element)) {
          const Value bits = bit_cast(weight, DType::I32) + 0x8000;
          field = i == 0 ? (bits >> 16) & 0xffff : bits & -0x10000;
          totals[v] = totals[v] + weight;
        } else {
          const Value rounded = mul_add(weight, highest, rounder);
          const Value bits = bit_cast(rounded, DType::I32);
          field = i == 0 ? bits & 0xff : bits << (8 * i);
          totals[v] = totals[v] + (rounded - rounder);
        }
        words[v] = i == 0 ? field : words[v] | field;
      }
    }
    store_sums(probabilities(keys, scores) + unsigned_div(first, count) * width_, words);
    return totals;
  };
  return builder_.loop(keys.begin, end, count, zero_sums(builder_, DType::F32, shape_.vectors),
                       weigh_word);
}

void AttentionDots::multiply_values(const BodyEmitter& emitter, const Interval& keys,
                                    const Pointer& scores, const Values& decays,
                                    const Values& gains, const Pointer& sums) const {
  const ScheduledLoop& columns = kernel_.loop(Role::Column);
  const int step = packing_.step_depth();
  multiply_rows(emitter, 2, columns,
                {builder_.index(0), BodyEmitter(emitter).index(columns.extent)},
                in_steps(kernel_.loop(Role::Key)),
                {unsigned_div(keys.begin, step), unsigned_div(padded_end(keys), step)},
                probabilities(keys, scores), [&](const Value& column, const Values& products) {
                  Values row = load_sums(sums + column * width_, shape_.vectors);
                  for (int v = 0; v < shape_.vectors; ++v) {
                    row[v] = mul_add(products[v], gains[v], row[v] * decays[v]);
                  }
                  store_sums(sums + column * width_, row);
                });
}

}  // namespace vitrify::cpu

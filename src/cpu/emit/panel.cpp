// The vector decoders. Each loads what it needs, and LLVM shares what the slices of a step repeat.

#include "cpu/emit/panel.h"

#include <array>
#include <numeric>

#include "codegen/arithmetic.h"
#include "cpu/emit/dot.h"

namespace vitrify::cpu {
namespace {

using codegen::Pointer;
using codegen::Value;
using codegen::Values;

/// Field `number` of each lane of `words`, in the lowest bits of that lane.
Value integer_field(const Value& words, const BitStream& stream, bool is_signed, int number) {
  if (stream.bits == stream.lane_bits()) return words;
  const int shift = number * stream.bits % stream.lane_bits();
  if (!is_signed) {
    int64_t mask = 0;
    for (int way = 0; way < stream.ways; ++way) {
      mask = mask << stream.lane_bits() | ((1 << stream.bits) - 1);
    }
    return (words >> shift) & mask;
  }
  const int spare = stream.lane_bits() - stream.bits;
  const Value lanes = reinterpret(words, stream.ways == 2 ? DType::I16 : DType::I32);
  return reinterpret((lanes << (spare - shift)) >> spare, DType::I32);
}

class Decoder {
 public:
  Decoder(BodyEmitter& emitter, const Panel& panel, DType dtype, const Shift& shift)
      : builder_(emitter.builder()),
        packing_(panel.packing),
        dtype_(dtype),
        lanes_(builder_.target().tile_lanes(dtype)),
        width_(panel.width(dtype)),
        rows_(emitter.advance(panel.rows.start, panel.rows.step, shift)) {
    if (packing_.has_side() && !panel.is_decoded) {
      side_ = emitter.advance(panel.side.start, panel.side.step, shift);
    }
  }

  Value load(int row, int vector) const { return load(rows_, row, vector); }

  Value decode(int slice, int vector) const {
    if (packing_.unit != Unit::Blocks) return expand(slice, vector);
    const int column = slice % 2 * 2;
    return codegen::shuffle(expand(slice & ~1, vector), expand(slice | 1, vector),
                            std::array{column, 4 + column, column + 1, 5 + column});
  }

 private:
  Value expand(int slice, int vector) const {
    if (packing_.sparse) return packing_.dot ? spread_words(slice, vector) : spread(slice, vector);
    const std::optional<BitStream> stream = packing_.stream();
    if (!stream) return convert(load(slice, vector), dtype_);
    if (!packing_.format) return load(slice, vector);

    const FormatInfo& format = info(*packing_.format);
    Value value = format.is_integer()
                      ? integer_field(load(slice * stream->bits / stream->lane_bits(), vector),
                                      *stream, format.lowest < 0, slice)
                      : small_float(format, slice, vector);
    if (packing_.dot) return value;
    value = convert(value, dtype_);
    if (packing_.group == 0) return value;
    return mul_add(value, load(side_, 0, vector), load(side_, 1, vector));
  }

  Value load(const Pointer& from, int row, int vector) const {
    return builder_.load(from + (row * width_ + int64_t{vector} * lanes_), lanes_);
  }

  /// As a float16. Two vectors' worth of 16-bit words are worked on together.
  Value small_float(const FormatInfo& format, int slice, int vector) const {
    const auto words = [&](int row) {
      return builder_.load(rows_ + (row * width_ + int64_t{vector - vector % 2} * lanes_),
                           2 * lanes_);
    };
    const int row = slice * format.bits / 16;
    const int excess = slice * format.bits % 16 + format.bits - 16;
    const Value at_top = excess <= 0 ? words(row) << -excess
                                     : (words(row + 1) << (16 - excess)) |
                                           ((words(row) >> excess) & (0xffff >> excess));
    const int magnitude = ((1 << (format.bits - 1)) - 1) << format.shift_in_half();
    const Value halves = (at_top >> (5 - format.exponent_bits)) & (magnitude - 0x8000);
    std::vector<int> own(lanes_);
    std::iota(own.begin(), own.end(), vector % 2 * lanes_);
    return bit_cast(codegen::shuffle(halves, halves, own), DType::F16);
  }

  Value place_of(int kept, int vector) const {
    return integer_field(load(side_, 0, vector), Packing::positions, false, kept);
  }

  Value spread(int slice, int vector) const {
    const int four = slice / 4;
    const auto is_kept = [&](int place) {
      return not_equal(load(side_, 0, vector) & static_cast<int32_t>(1U << (4 * four + place)), 0);
    };
    const auto kept = [&](int which) { return convert(load(2 * four + which, vector), dtype_); };
    // A place holds the element of its own half, unless the end of that half has taken it.
    const int half = slice % 4 / 2;
    const int end = 3 * half;
    const Value element =
        slice % 4 == end ? kept(half) : select(is_kept(end), kept(1 - half), kept(half));
    return select(is_kept(slice % 4), element, 0);
  }

  /// Puts four bytes together as a dense panel holds them.
  Value spread_words(int slice, int vector) const {
    const BitStream dense{DType::I32, 8, packing_.slice_depth()};
    const int first = slice * dense.ways / 4 * 2;
    Value word = builder_.constant(Scalar::integer(DType::I32, 0));
    for (const int kept : {first, first + 1}) {
      const Value place = place_of(kept, vector);
      const Value shift = dense.ways == 4 ? place << 3 : (place & 1) << 4 | (place & 2) << 2;
      word = word | convert(bit_cast(load(kept, vector), DType::U8), DType::I32) << shift;
    }
    return integer_field(word, dense, true, slice);
  }

  Builder& builder_;
  const Packing& packing_;
  DType dtype_;
  int lanes_;
  int64_t width_;
  Pointer rows_;
  Pointer side_;
};

}  // namespace

Values read_slice(BodyEmitter& emitter, const Panel& panel, DType dtype, int slice,
                  const Shift& shift, size_t count) {
  const Decoder decoder(emitter, panel, dtype, shift);
  Values vectors;
  for (int vector = 0; vectors.size() < count; ++vector) {
    vectors.push_back(panel.is_decoded ? decoder.load(slice, vector)
                                       : decoder.decode(slice, vector));
  }
  return vectors;
}

}  // namespace vitrify::cpu

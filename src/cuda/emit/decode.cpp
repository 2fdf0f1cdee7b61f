// No code passes through a conversion instruction. An integer is laid in the fraction of a float
// whose last bit is worth 1, and a small float's fields over those of the wide one. A multiply-add
// then makes each exact.

#include "cuda/emit/decode.h"

#include <cmath>

namespace vitrify::cuda {
namespace {

using codegen::Value;
using codegen::Values;

constexpr uint32_t twice(uint32_t half) { return half * 0x10001; }

class Decoder {
 public:
  Decoder(const MatrixInstruction& instruction, const Matmul& how, const PackedSlice& slice)
      : builder_(&Builder::of(slice.rows.first)),
        instruction_(&instruction),
        how_(how),
        slice_(slice) {}

  std::vector<Values> operator()(int step) {
    std::vector<Values> all = how_.codes ? std::vector<Values>(slice_.rows.count / fragment_rows)
                                         : load_rows(*instruction_, slice_.rows)(step);
    for (int row = 0; Values & registers : all) {
      for (int i = 0; how_.codes && i < fragment_size; ++i) {
        registers.push_back(decode(row + i % 2 * 8, step, i / 2));
      }
      if (how_.is_sparse) registers.push_back(places(row, step));
      row += fragment_rows;
    }
    return all;
  }

 private:
  bool is_bfloat16() const { return instruction_->element == Element::BF16; }
  Value bits(uint32_t word) const { return builder_->number(static_cast<int32_t>(word)); }

  /// A pair of a whole number that the type holds exactly.
  Value pair_of(double number) const {
    int exponent = 0;
    const double fraction = std::frexp(std::abs(number), &exponent);
    const int width = is_bfloat16() ? 7 : 10;
    const int field = exponent - 1 + (is_bfloat16() ? 127 : 15);
    const auto size = static_cast<uint32_t>(std::ldexp(field + 2 * fraction - 1, width));
    return bits(twice(number < 0 ? size | 0x8000 : size));
  }

  Value mul_add(const Value& a, const Value& b, const Value& c) const {
    return builder_->mul_add_pairs(instruction_->element, a, b, c);
  }

  /// This lane's word of a chunk, for the row that is `row` below its own.
  Value word(int row, int chunk) {
    if (!words_.contains({row, chunk})) {
      const WarpRows& rows = slice_.rows;
      const int top = row / fragment_rows * fragment_rows;
      const int first = chunk / 2 * 2;
      const int count = std::min(rows.tile.chunks - first, 2);
      const Value lane = builder_->lane();
      const SharedAddress from =
          rows.tile.at(rows.first + (lane & 15), (lane >> 4) & (count - 1), top, first);
      for (int i = 0; const Value& each : builder_->load_matrices(from, false, 2 * count)) {
        words_[{top + i % 2 * 8, first + i / 2}] = each;
        ++i;
      }
    }
    return words_.at({row, chunk});
  }

  Value side_word(const SharedTile& side, const Value& group, const Value& row) const {
    const Value address = side.start + (group * side.pitch + (slice_.rows.first + row) * 4);
    return builder_->load_shared({address}, DType::I32, 1)[0];
  }

  Value places(int row, int step) const {
    const Value own = (builder_->lane() >> 2) + row;
    const Value member = builder_->lane() & 3;
    if (instruction_->element == Element::S8) {
      // The four lanes take the two rows, and then the same for the second half of the step.
      return side_word(slice_.places, (member >> 1) + 2 * step, own + (member & 1) * 8);
    }
    // Two lanes each take one half of the step, for both rows.
    const Value group = builder_->number(step);
    return builder_->pick_bytes(side_word(slice_.places, group, own),
                                side_word(slice_.places, group, own + 8),
                                (member & 1) * 0x2222 + 0x5410);
  }

  /// Register `half` of a row in a step.
  Value decode(int row, int step, int half) {
    const FormatInfo& format = info(*how_.codes);
    if (format.bits == 4) {
      return with_factors(from_nibbles(word(row, step / 2) >> (step % 2 * 8 + half * 4)), row,
                          step);
    }
    if (format.is_integer()) return from_bytes(word(row, step) >> half * 8);
    return from_floats(float_bytes(row, step) << (1 - half) * 8, format);
  }

  /// The word whose bytes each start with a code. The fourth step of 6-bit codes lies in the two
  /// bits that each of the others leaves.
  Value float_bytes(int row, int step) {
    if (step < slice_.rows.tile.chunks) return word(row, step);
    Value bytes = builder_->number(0);
    for (int i = 0; i < 3; ++i) bytes = bytes | ((word(row, i) & 0x03030303) << (6 - 2 * i));
    return bytes;
  }

  Value from_nibbles(const Value& word) const {
    const double base = is_bfloat16() ? 128 : 1024;
    const Value raised =
        builder_->mask_and_flip(word, twice(0xf), twice(is_bfloat16() ? 0x4300 : 0x6400));
    return mul_add(raised, pair_of(1), pair_of(-base - static_cast<double>(how_.zero)));
  }

  Value from_bytes(const Value& word) const {
    if (!is_bfloat16()) {
      return mul_add(builder_->mask_and_flip(word, twice(0xff), twice(0x6480)), pair_of(1),
                     pair_of(-1152));
    }
    // The fraction has room for seven bits. The sign makes -128 into -256.
    return mul_add(builder_->mask_and_flip(word, twice(0x7f), twice(0x4300)), pair_of(1),
                   builder_->mask_and_flip(word, twice(0x80), twice(0xc300)));
  }

  /// The codes start at the top of each half.
  Value from_floats(const Value& word, const FormatInfo& format) const {
    const int shift = (is_bfloat16() ? 8 : 5) - format.exponent_bits;
    const uint32_t magnitude = ((1U << (format.bits - 1)) - 1) << (16 - format.bits - shift);
    const Value fields = ((word >> shift) & bits(twice(magnitude))) | (word & bits(twice(0x8000)));
    return mul_add(fields, pair_of(std::ldexp(1, (is_bfloat16() ? 127 : 15) - format.bias())),
                   bits(twice(0x8000)));
  }

  Value with_factors(const Value& codes, int row, int step) {
    if (how_.factor_group == 0) return codes;
    const int64_t group = int64_t{step} * 2 * chunk_length(DType::F16) / how_.factor_group;
    Value& both = factors_[{row, group}];
    if (!both)
      both = side_word(slice_.factors, builder_->number(group), (builder_->lane() >> 2) + row);
    return mul_add(codes, builder_->pick_bytes(both, both, bits(0x1010)),
                   builder_->pick_bytes(both, both, bits(0x3232)));
  }

  Builder* builder_;
  const MatrixInstruction* instruction_;
  Matmul how_;
  PackedSlice slice_;
  // What has been loaded, by row and by chunk or group.
  std::map<std::pair<int, int>, Value> words_;
  std::map<std::pair<int, int64_t>, Value> factors_;
};

}  // namespace

RowRegisters decode_rows(const MatrixInstruction& instruction, const Matmul& how,
                         const PackedSlice& slice) {
  return Decoder(instruction, how, slice);
}

}  // namespace vitrify::cuda

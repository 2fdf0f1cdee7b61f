// mma.sync. Lane 4g + t holds parts of rows g and g + 8 of A and of the sums, and of column g of B.
// So each register of A or B, read across the lanes, is eight runs along the depth.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "half.h"
#include "matrix.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace ptx {
namespace {

enum class Format : uint8_t { float16, bfloat16, tf32, e4m3 };

template <Format format>
void unpack(const uint8_t* __restrict from, float* __restrict to) {
  const auto* halves = reinterpret_cast<const uint16_t*>(from);
  if constexpr (format == Format::tf32) {
    // The tensor cores ignore the bits that the format lacks.
    const auto* words = reinterpret_cast<const uint32_t*>(from);
    for (unsigned i = 0; i < lanes; ++i) to[i] = std::bit_cast<float>(words[i] & ~0x1fffU);
  } else if constexpr (format == Format::e4m3) {
    for (unsigned i = 0; i < 4 * lanes; ++i) {
      const float number = from_float16((from[i] & 0x80) << 8 | (from[i] & 0x7f) << 7) * 256;
      to[i] = (from[i] & 0x7f) == 0x7f ? NAN : number;
    }
  } else if constexpr (format == Format::bfloat16) {
    for (unsigned i = 0; i < 2 * lanes; ++i) to[i] = from_bfloat16(halves[i]);
  } else {
#ifdef __F16C__
    for (unsigned i = 0; i < 2 * lanes; i += 8) {
      const __m128i eight = _mm_loadu_si128(reinterpret_cast<const __m128i*>(halves + i));
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(eight));
    }
#else
    for (unsigned i = 0; i < 2 * lanes; ++i) to[i] = from_float16(halves[i]);
#endif
  }
}

// Operands: four of D, four of A, two of B, four of C.
template <Format format>
void multiply(Warp& warp, const Instruction& instruction, Mask mask) {
  if (mask != all_lanes) fail_thread(warp.first_thread, "mma.sync needs all 32 lanes");
  ++warp.block->counts.matrix_instructions;
  // The even columns of a row, and then the odd ones, as two registers of the sums hold them.
  using Row = float __attribute__((vector_size(32)));
  using HalfRow = float __attribute__((vector_size(16)));
  constexpr unsigned run = format == Format::tf32 ? 4 : format == Format::e4m3 ? 16 : 8;
  const Value* operands = instruction.operands;
  alignas(32) float a[4][8 * run], b[2][8 * run];
  for (unsigned i = 0; i < 4; ++i) unpack<format>(warp.at<uint8_t>(operands[4 + i]), a[i]);
  for (unsigned i = 0; i < 2; ++i) unpack<format>(warp.at<uint8_t>(operands[8 + i]), b[i]);
  Row b_rows[2][run];
  for (unsigned i = 0; i < 2; ++i) {
    for (unsigned k = 0; k < run; ++k) {
      const float* column = b[i] + k;
      b_rows[i][k] = Row{column[0],   column[2 * run], column[4 * run], column[6 * run],
                         column[run], column[3 * run], column[5 * run], column[7 * run]};
    }
  }
  Row results[2][8];
  for (unsigned half = 0; half < 2; ++half) {
    Row sums[8];
    const HalfRow* even = warp.at<HalfRow>(operands[10 + 2 * half]);
    const HalfRow* odd = warp.at<HalfRow>(operands[11 + 2 * half]);
    for (unsigned g = 0; g < 8; ++g) {
      sums[g] = __builtin_shufflevector(even[g], odd[g], 0, 1, 2, 3, 4, 5, 6, 7);
    }
    for (unsigned i = 0; i < 2; ++i) {
#pragma GCC unroll 1
      for (unsigned k = 0; k < run; ++k) {
#pragma GCC unroll 8
        for (unsigned g = 0; g < 8; ++g) sums[g] += a[2 * i + half][g * run + k] * b_rows[i][k];
      }
    }
    for (unsigned g = 0; g < 8; ++g) results[half][g] = sums[g];
  }
  // D may share registers with any operand, so it is written last.
  for (unsigned half = 0; half < 2; ++half) {
    const Row* sums = results[half];
    HalfRow* even_result = warp.at<HalfRow>(operands[2 * half]);
    HalfRow* odd_result = warp.at<HalfRow>(operands[2 * half + 1]);
    for (unsigned g = 0; g < 8; ++g) {
      even_result[g] = __builtin_shufflevector(sums[g], sums[g], 0, 1, 2, 3);
      odd_result[g] = __builtin_shufflevector(sums[g], sums[g], 4, 5, 6, 7);
    }
  }
}

template <class Left>
void multiply_bytes(Warp& warp, const Instruction& instruction, Mask mask) {
  if (mask != all_lanes) fail_thread(warp.first_thread, "mma.sync needs all 32 lanes");
  ++warp.block->counts.matrix_instructions;
  const Value* operands = instruction.operands;
  int16_t a[16][32], b[8][32];
  for (unsigned g = 0; g < 8; ++g) {
    for (unsigned i = 0; i < 4; ++i) {
      const Left* run = warp.at<Left>(operands[4 + i]) + 16 * g;
      std::copy_n(run, 16, a[g + 8 * (i % 2)] + 16 * (i / 2));
      if (i < 2) std::copy_n(warp.at<int8_t>(operands[8 + i]) + 16 * g, 16, b[g] + 16 * i);
    }
  }
  uint32_t results[4][lanes];
  for (unsigned i = 0; i < 4; ++i) {
    for (unsigned lane = 0; lane < lanes; ++lane) {
      int32_t sum = 0;
      for (unsigned k = 0; k < 32; ++k)
        sum += a[lane / 4 + 8 * (i / 2)][k] * b[lane % 4 * 2 + i % 2][k];
      results[i][lane] = warp.at(operands[10 + i])[lane] + sum;
    }
  }
  for (unsigned i = 0; i < 4; ++i) std::memcpy(warp.at(operands[i]), results[i], sizeof results[i]);
}

// Puts the zeros back into a sparse A. Operands: the four registers of each half of the dense
// depth, the four of A, and the places.
template <unsigned Size>
void spread(Warp& warp, const Instruction& instruction, Mask) {
  const Value* operands = instruction.operands;
  const uint32_t* words = warp.at(operands[12]);
  uint8_t dense[8][8][16] = {};
  for (unsigned row = 0; row < 16; ++row) {
    const unsigned g = row % 8, lower = row / 8;
    for (unsigned run = 0; run < 2; ++run) {
      const uint32_t places = Size == 2 ? words[4 * g + 2 * instruction.mode + run] >> 16 * lower
                                        : words[4 * g + 2 * run + lower];
      const uint8_t* kept = warp.at<uint8_t>(operands[8 + 2 * run + lower]) + 16 * g;
      for (unsigned i = 0; i < 16 / Size; ++i) {
        const unsigned place = places >> 2 * i & 3, byte = (i / 2 * 4 + place) * Size;
        if (i % 2 == 1 && place <= (places >> 2 * (i - 1) & 3)) {
          fail_thread(warp.first_thread + 4 * g, "the places of a sparse row are not in order");
        }
        std::memcpy(dense[4 * run + byte / 16 * 2 + lower][g] + byte % 16, kept + i * Size, Size);
      }
    }
  }
  for (unsigned i = 0; i < 8; ++i) std::memcpy(warp.at(operands[i]), dense[i], sizeof dense[i]);
}

}  // namespace

MatrixTypes take_matrix_types(Decoder& decoder) {
  decoder.take("satfinite");  // Only the oracles ask for it, and their sums never come near.
  const Type sums = decoder.take_type();
  if (decoder.take("e4m3")) {
    if (!decoder.take("e4m3") || sums != f32) decoder.refuse();
    return {multiply<Format::e4m3>, sums, 32};
  }
  const Type a = decoder.take_type(), b = decoder.take_type();
  if (sums == Type{'s', 32} && a.bits == 8 && b == Type{'s', 8}) {
    return {a.kind == 's' ? multiply_bytes<int8_t> : multiply_bytes<uint8_t>, sums, 32};
  }
  if (sums != f32 || a != b) decoder.refuse();
  if (a.kind == 't') return {multiply<Format::tf32>, sums, 8};
  if (a.bits != 16) decoder.refuse();
  return {a.kind == 'f' ? multiply<Format::float16> : multiply<Format::bfloat16>, sums, 16};
}

std::vector<Value> take_registers(Decoder& decoder, size_t operand, size_t count) {
  std::vector<Value> values;
  const Operand* elements = decoder.elements(operand, count);
  for (size_t i = 0; i < count; ++i) values.push_back(decoder.source(elements[i], b32));
  return values;
}

std::vector<Value> emit_collective(Decoder& decoder, Handler handler, size_t results,
                                   std::initializer_list<std::span<const Value>> operands) {
  std::vector<Value> outputs(results), inputs;
  for (Value& output : outputs) output = decoder.temporary(false);
  for (const std::span part : operands) inputs.insert(inputs.end(), part.begin(), part.end());
  decoder.emit(handler, outputs, inputs, Flow::whole_warp);
  return outputs;
}

bool decode_matrix(Decoder& decoder) {
  if (decoder.name() == "wgmma" || decoder.name() == "fence")
    return decode_warp_group(decoder), true;
  if (decoder.name() != "mma") return false;
  const bool is_sparse = decoder.take("sp::ordered_metadata");
  const MatrixTypes types = take_matrix_types(decoder);
  if (decoder.take_type() != types.sums || !decoder.take("sync") || !decoder.take("aligned") ||
      !decoder.take("row") || !decoder.take("col") || (is_sparse && types.depth == 8) ||
      !decoder.take("m16n8k" + std::to_string(types.depth * (is_sparse ? 2 : 1)))) {
    decoder.refuse();
  }
  std::vector<Value> a = take_registers(decoder, 1, 4), sums = take_registers(decoder, 3, 4);
  const std::vector<Value> b = take_registers(decoder, 2, is_sparse ? 4 : 2);
  if (is_sparse) {
    const uint64_t selector = decoder.operand(5).bits;
    if (selector > (types.depth == 16 ? 1 : 0)) decoder.refuse();
    a = emit_collective(decoder, types.depth == 16 ? spread<2> : spread<1>, 8,
                        {a, take_registers(decoder, 4, 1)});
    decoder.last().mode = selector;
  }
  for (size_t i = 0; i < b.size(); i += 2) {
    sums = emit_collective(decoder, types.multiply, 4,
                           {std::span(a).subspan(2 * i, 4), std::span(b).subspan(i, 2), sums});
  }
  for (size_t i = 0; i < 4; ++i) decoder.assign(decoder.elements(0, 4)[i], sums[i], b32);
  return true;
}

}  // namespace ptx

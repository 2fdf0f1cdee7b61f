// mma.sync. Lane 4g + t holds parts of rows g and g + 8 of A and of the sums, and of column g of B.
// So each register of A or B, read across the lanes, is eight runs along the depth.
#include <cstring>

#include "decoder.h"
#include "half.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace ptx {
namespace {

enum class Format : uint8_t { float16, bfloat16, tf32 };

template <Format format>
void unpack(const uint8_t* __restrict from, float* __restrict to) {
  const auto* halves = reinterpret_cast<const uint16_t*>(from);
  if constexpr (format == Format::tf32) {
    // The tensor cores ignore the bits that the format lacks.
    const auto* words = reinterpret_cast<const uint32_t*>(from);
    for (unsigned i = 0; i < lanes; ++i) to[i] = std::bit_cast<float>(words[i] & ~0x1fffU);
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
  constexpr unsigned run = format == Format::tf32 ? 4 : 8;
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

}  // namespace

bool decode_matrix(Decoder& decoder) {
  if (decoder.name() != "mma") return false;
  const Type result = decoder.take_type(), a = decoder.take_type(), b = decoder.take_type();
  if (result != f32 || decoder.take_type() != f32 || a != b || !decoder.take("sync") ||
      !decoder.take("aligned") || !decoder.take("row") || !decoder.take("col")) {
    decoder.refuse();
  }
  const Handler handler = a == Type{'f', 16}   ? multiply<Format::float16>
                          : a == Type{'g', 16} ? multiply<Format::bfloat16>
                          : a.kind == 't'      ? multiply<Format::tf32>
                                               : nullptr;
  if (!handler || !decoder.take(a.kind == 't' ? "m16n8k8" : "m16n8k16")) decoder.refuse();
  std::vector<Value> outputs(4), inputs;
  for (size_t index = 1; index <= 3; ++index) {
    const size_t count = index == 2 ? 2 : 4;
    const Operand* elements = decoder.elements(index, count);
    for (size_t i = 0; i < count; ++i) inputs.push_back(decoder.source(elements[i], b32));
  }
  for (Value& output : outputs) output = decoder.temporary(false);
  decoder.emit(handler, outputs, inputs, Flow::whole_warp);
  for (size_t i = 0; i < 4; ++i) decoder.assign(decoder.elements(0, 4)[i], outputs[i], f32);
  return true;
}

}  // namespace ptx

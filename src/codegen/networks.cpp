// The operations of arithmetic.h that are networks of shuffles.

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/error.h"
#include "codegen/arithmetic.h"

namespace vitrify::codegen {
namespace {

/// x86 shuffles single lanes cheaply only within blocks of this size, and whole blocks cheaply too.
constexpr int block_bytes = 16;

Value lanes_from(const Value& vector, int first, int count) {
  std::vector<int> picks(count);
  std::iota(picks.begin(), picks.end(), first);
  return codegen::shuffle(vector, vector, picks);
}

/// Within each block, alternates the lanes of the lower (0) or upper (1) halves of `a` and `b`.
Value interleave(const Value& a, const Value& b, int block, int half) {
  std::vector<int> picks(a.lanes);
  for (int lane = 0; lane < a.lanes; ++lane) {
    const int within = lane % block;
    picks[lane] = within % 2 * a.lanes + (lane - within) + half * block / 2 + within / 2;
  }
  return codegen::shuffle(a, b, picks);
}

/// The even (0) or odd (1) blocks of `a` followed by `b`.
Value alternate_blocks(const Value& a, const Value& b, int block, int parity) {
  std::vector<int> picks(a.lanes);
  for (int lane = 0; lane < a.lanes; ++lane) {
    picks[lane] = (lane / block * 2 + parity) * block + lane % block;
  }
  return codegen::shuffle(a, b, picks);
}

}  // namespace

Value fold_lanes(const Value& vector,
                 const std::function<Value(const Value&, const Value&)>& combine) {
  expect(std::has_single_bit(static_cast<unsigned>(vector.lanes)), "lanes are a power of two");
  Value folded = vector;
  for (int half = vector.lanes / 2; half >= 1; half /= 2) {
    const Value lower = lanes_from(folded, 0, half);
    folded = combine(lower, lanes_from(folded, half, half));
  }
  return folded;
}

Values transpose(const Values& rows) {
  expect(std::has_single_bit(rows.size()), "a transposition has a power of two of rows");
  const int size = static_cast<int>(rows.size());
  const int block = std::min(size, block_bytes / size_in_bytes(rows[0].dtype));
  Values current;
  for (const Value& row : rows) current.push_back(splat(row, size));
  Values next(size);

  // log2(n) perfect shuffles transpose an n × n matrix: first each square of one block's width...
  for (int round = 1; round < block; round *= 2) {
    for (int row = 0; row < size; ++row) {
      const int within = row % block;
      const int source = row - within + within / 2;
      next[row] = interleave(current[source], current[source + block / 2], block, within % 2);
    }
    std::swap(current, next);
  }
  // ...and then the matrix of those squares.
  const int blocks = size / block;
  for (int round = 1; round < blocks; round *= 2) {
    for (int row = 0; row < size; ++row) {
      const int band = row / block;
      const int source = band % (blocks / 2) * 2 * block + row % block;
      next[row] =
          alternate_blocks(current[source], current[source + block], block, band / (blocks / 2));
    }
    std::swap(current, next);
  }
  return current;
}

}  // namespace vitrify::codegen

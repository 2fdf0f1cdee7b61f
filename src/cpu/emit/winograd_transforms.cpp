#include "cpu/emit/winograd_transforms.h"

#include <algorithm>

#include "codegen/arithmetic.h"

namespace vitrify::cpu {
namespace {

/// The sum of `weights[i] * values[i]` over the `i` from `first` in steps of `step`, if it has
/// terms.
codegen::Value combination(std::span<const double> weights, const codegen::Values& values,
                           size_t first, size_t step) {
  std::vector<size_t> terms;
  for (size_t i = first; i < weights.size(); i += step) {
    if (weights[i] != 0) terms.push_back(i);
  }
  // Starting from a weight of one saves a multiplication.
  std::ranges::stable_partition(terms, [&](size_t i) { return weights[i] == 1; });
  codegen::Value sum;
  for (const size_t i : terms) {
    if (!sum) {
      sum = weights[i] == 1 ? values[i] : values[i] * weights[i];
    } else if (weights[i] == 1 || weights[i] == -1) {
      sum = weights[i] == 1 ? sum + values[i] : sum - values[i];
    } else {
      sum = mul_add(values[i], weights[i], sum);
    }
  }
  return sum;
}

/// A matrix, given by rows, times a vector.
codegen::Values apply_matrix(std::span<const double> matrix, const codegen::Values& values) {
  codegen::Values result;
  for (size_t row = 0; row < matrix.size(); row += values.size()) {
    result.push_back(combination(matrix.subspan(row, values.size()), values, 0, 1));
  }
  return result;
}

/// The same, where the rows for the points p and -p differ only in the sign of their odd columns,
/// and so share their two halves.
codegen::Values apply_in_pairs(std::span<const double> matrix, const codegen::Values& values) {
  const size_t rows = matrix.size() / values.size();
  const auto row = [&](size_t i) { return matrix.subspan(i * values.size(), values.size()); };
  codegen::Values result{combination(row(0), values, 0, 1)};
  for (size_t i = 1; i + 1 < rows; i += 2) {
    const codegen::Value even = combination(row(i), values, 0, 2);
    const codegen::Value odd = combination(row(i), values, 1, 2);
    result.insert(result.end(), {even + odd, even - odd});
  }
  result.push_back(combination(row(rows - 1), values, 0, 1));
  return result;
}

}  // namespace

/// B^T times a vector.
codegen::Values apply_input_matrix(const WinogradForm& form, const codegen::Values& values) {
  return form.doubles() ? apply_matrix(form.input, values) : apply_in_pairs(form.input, values);
}

/// A^T times a vector. Of the columns for p and -p, even rows take the sum and odd the difference.
codegen::Values apply_output_matrix(const WinogradForm& form, const codegen::Values& values) {
  if (form.doubles()) return apply_matrix(form.output, values);
  const size_t side = values.size();
  std::array<codegen::Values, 2> paired{values, values};
  for (size_t i = 1; i + 1 < side; i += 2) {
    paired[0][i] = values[i] + values[i + 1];
    paired[1][i] = values[i] - values[i + 1];
  }
  codegen::Values result;
  for (size_t i = 0; i < static_cast<size_t>(form.patch); ++i) {
    const std::span<const double> row = form.output.subspan(i * side, side);
    std::vector<double> weights(row.begin(), row.end());
    for (size_t second = 2; second + 1 < side; second += 2) weights[second] = 0;
    result.push_back(combination(weights, paired.at(i % 2), 0, 1));
  }
  return result;
}

/// G times a vector.
codegen::Values apply_filter_matrix(const WinogradForm& form, const codegen::Values& values) {
  return form.doubles() ? apply_matrix(form.filter, values) : apply_in_pairs(form.filter, values);
}

codegen::Values apply_taps_matrix(const WinogradForm& form, const codegen::Values& values) {
  return apply_matrix(form.taps, values);
}

codegen::Values load_taps(BodyEmitter emitter, const codegen::Value& column) {
  const Target& target = emitter.builder().target();
  const Access& weights = emitter.kernel().operands[1];
  const codegen::Pointer first = emitter.advance(emitter.buffer(weights), weights.offset) + column;
  codegen::Values taps;
  for (int64_t tap = 0; tap < 9; ++tap) {
    const codegen::Pointer place = first + tap * target.panel_width(DType::F32);
    taps.push_back(convert(emitter.builder().load(place, target.loop_lanes()), DType::F32));
  }
  return taps;
}

void transform(const WinogradForm& form, Matrix matrix, int side,
               const std::function<codegen::Value(int, int)>& read,
               const std::function<void(int, int, const codegen::Value&)>& write) {
  std::vector<codegen::Values> rows;
  for (int i = 0; i < side; ++i) {
    codegen::Values row;
    for (int j = 0; j < side; ++j) row.push_back(read(i, j));
    rows.push_back(matrix(form, row));
  }
  for (int j = 0; j < std::ssize(rows.front()); ++j) {
    codegen::Values column;
    for (const codegen::Values& row : rows) column.push_back(row[j]);
    for (int i = 0; const codegen::Value& value : matrix(form, column)) write(i++, j, value);
  }
}

}  // namespace vitrify::cpu

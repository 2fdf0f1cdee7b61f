#include "cuda/emit/microkernel.h"

namespace vitrify::cuda {

using codegen::Value;
using codegen::Values;
using enum MatrixInstruction::Kind;

namespace {

/// Rows of up to this many chunks are multiplied by straight code: a head of 128 halves.
constexpr int longest_unrolled = 16;

Values load_operand(const MatrixInstruction& instruction, const SharedAddress& from) {
  Builder& builder = Builder::of(from.base);
  Values words = builder.load_matrices(from, false);
  if (instruction.element != Element::TF32) return words;
  for (Value& word : words) word = builder.round_to_tf32(word);
  return words;
}

/// Columns are loaded as they are needed, which keeps few of them in registers.
Values step_by_warp(const MatrixInstruction& instruction, const std::vector<Values>& rows,
                    const WarpRows& columns, int step, Values sums) {
  Builder& builder = Builder::of(sums[0]);
  const Value lane = builder.lane();
  const bool is_sparse = instruction.kind == Sparse;
  // One load brings four chunks of 8 columns, or two of 16.
  const Value own = columns.first + (is_sparse ? lane & 7 : (lane >> 4) * 8 + (lane & 7));
  const Value chunk = is_sparse ? lane >> 3 : (lane >> 3) & 1;
  const int chunks = is_sparse ? 4 : 2;
  for (int column = 0; column < columns.count;) {
    const Values words =
        load_operand(instruction, columns.tile.at(own, chunk, column, step * chunks));
    for (int word = 0; word < 4; word += chunks, column += fragment_columns) {
      for (int band = 0; const Values& row : rows) {
        const int first = (band++ * columns.count + column) / fragment_columns * fragment_size;
        std::ranges::copy(builder.multiply_matrices(instruction, row, part_of(words, word, chunks),
                                                    part_of(sums, first, fragment_size)),
                          sums.begin() + first);
      }
    }
  }
  return sums;
}

Value describe(const SharedTile& tile, const Value& start, int step) {
  return Builder::of(start).describe_tile(start, tile.chunks, step * 2 * chunk_bytes);
}

/// `rows` has what the instruction takes for them in each step.
Values start_by_warp_group(const MatrixInstruction& instruction, const std::vector<Values>& rows,
                           const SharedTile& columns, Values sums) {
  Builder& builder = Builder::of(sums[0]);
  for (int step = 0; step < std::ssize(rows); ++step) {
    sums = builder.multiply_tiles(instruction, rows[step], describe(columns, columns.start, step),
                                  sums);
  }
  builder.commit_batch();
  return sums;
}

/// One chunk of the depth.
Values step_by_multiply_adds(const WarpRows& left, const WarpRows& right, const Value& chunk,
                             Values sums) {
  Builder& builder = Builder::of(chunk);
  const DType dtype = sums[0].dtype;
  const Value lane = builder.lane();
  const auto load = [&](const WarpRows& side, const Value& row, int more_rows) {
    return builder.load_shared(side.tile.at(side.first + row, chunk, more_rows), dtype,
                               chunk_length(dtype));
  };
  std::vector<Values> columns;
  for (int column = 0; column < right.count; column += fragment_columns) {
    for (const int second : {0, 1}) columns.push_back(load(right, (lane & 3) * 2 + second, column));
  }
  for (size_t half = 0; static_cast<int>(half) < left.count / 8; ++half) {
    const Values row = load(left, lane >> 2, static_cast<int>(half) * 8);
    for (size_t i = 0; i < columns.size(); ++i) {
      Value& sum =
          sums[(half / 2 * columns.size() / 2 + i / 2) * fragment_size + half % 2 * 2 + i % 2];
      for (size_t k = 0; k < row.size(); ++k) sum = mul_add(row[k], columns[i][k], sum);
    }
  }
  return sums;
}

}  // namespace

std::pair<Value, Value> warp_corner(Builder& builder, const TileSchedule& tile) {
  const Value warp = tile.uses(WarpGroup) ? builder.uniform_warp() : builder.warp();
  const Value row = unsigned_div(warp, tile.warp_columns);
  return {row * (tile.rows / tile.warp_rows),
          tile.warp_columns == 1
              ? builder.number(0)
              : (warp - row * tile.warp_columns) * (tile.columns / tile.warp_columns)};
}

RowRegisters load_rows(const MatrixInstruction& instruction, const WarpRows& rows) {
  return [&instruction, rows](int step) {
    const Value lane = Builder::of(rows.first).lane();
    std::vector<Values> all;
    for (int row = 0; row < rows.count; row += fragment_rows) {
      all.push_back(load_operand(instruction,
                                 rows.tile.at(rows.first + (lane & 15), lane >> 4, row, 2 * step)));
    }
    return all;
  };
}

Values multiply(const MatrixInstruction& instruction, const RowRegisters& rows,
                const WarpRows& columns, Values sums) {
  const int steps = columns.tile.chunks / (instruction.kind == Sparse ? 4 : 2);
  if (instruction.kind != WarpGroup) {
    for (int step = 0; step < steps; ++step) {
      sums = step_by_warp(instruction, rows(step), columns, step, sums);
    }
    return sums;
  }
  const size_t count = sums.size();
  for (int step = 0; step < steps; ++step)
    std::ranges::copy(rows(step).at(0), std::back_inserter(sums));
  const Values registers = Builder::of(sums[0]).begin_batch(sums);
  std::vector<Values> ready;
  for (size_t first = count; first < registers.size(); first += fragment_size) {
    ready.push_back(part_of(registers, first, fragment_size));
  }
  return start_by_warp_group(instruction, ready, columns.tile, part_of(registers, 0, count));
}

Values multiply(const MatrixInstruction* instruction, const WarpRows& rows, const WarpRows& columns,
                Values sums) {
  Builder& builder = Builder::of(rows.first);
  const int chunks = rows.tile.chunks;
  if (instruction == nullptr) {
    return builder.loop(builder.number(0), builder.number(chunks), 1, sums,
                        [&](const Value& chunk, const Values& now) {
                          return step_by_multiply_adds(rows, columns, chunk, now);
                        });
  }
  if (instruction->kind == WarpGroup) {
    const Value start = rows.tile.start + (rows.first & -(4 * fragment_rows)) * rows.tile.pitch;
    std::vector<Values> descriptions;
    for (int step = 0; step < chunks / 2; ++step)
      descriptions.push_back({describe(rows.tile, start, step)});
    return start_by_warp_group(*instruction, descriptions, columns.tile, builder.begin_batch(sums));
  }
  if (chunks <= longest_unrolled) {
    return multiply(*instruction, load_rows(*instruction, rows), columns, std::move(sums));
  }
  // Rows this long are not swizzled.
  return builder.loop(builder.number(0), builder.number(chunks * chunk_bytes), 2 * chunk_bytes,
                      sums, [&](const Value& offset, const Values& now) {
                        const auto moved = [&](const WarpRows& side) {
                          return WarpRows{side.tile.moved_by(offset), side.first, side.count};
                        };
                        const std::vector<Values> own = load_rows(*instruction, moved(rows))(0);
                        return step_by_warp(*instruction, own, moved(columns), 0, now);
                      });
}

}  // namespace vitrify::cuda

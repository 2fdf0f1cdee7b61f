// The four lanes that share a row each have a *run* of neighbouring columns: two of a fragment, or
// eight of a piece. Vectors are numbered down a thread's rows first, so that what they load for
// their columns is needed only briefly.

#include "base/checked.h"
#include "cuda/emit/epilogue.h"

namespace vitrify::cuda {

using codegen::Value;
using codegen::Values;

namespace {

constexpr int quad = 4;
/// ptxas would start a longer body for so many vectors at once that it spills.
constexpr size_t longest_interleaved_body = 12;

/// Those that the loads of one vector take, of which `rows` vectors share any that have no row.
int registers_for_loads(const BodyEmitter& emitter, int rows) {
  const ScheduledKernel& kernel = emitter.kernel();
  int bytes = 0;
  for (int position = 0; position < std::ssize(kernel.body); ++position) {
    const auto* load = kernel.body[position].as<instruction::Load>();
    if (load == nullptr || !emitter.depends_on(position, kernel.vector_variable)) continue;
    const bool is_packed = access_width(load->access, kernel.vector_loop(), kernel.width) > 1;
    const int own = kernel.width * std::max(size_in_bytes(load->access.dtype), is_packed ? 1 : 4);
    bytes += emitter.depends_on(position, kernel.loop(Role::Row).variable) ? own : own / rows;
  }
  return std::max(bytes * kernel.tile().columns / kernel.block_columns() / 4, 1);
}

/// Lane t of four has `pairs[j]`, and gets the t-th of lane j in its place.
Values transpose_pairs(Values pairs) {
  Builder& builder = Builder::of(pairs[0]);
  for (const size_t mask : {1, 2}) {
    const Value is_upper = not_equal(builder.lane() & mask, 0);
    for (size_t low = 0; low < pairs.size(); ++low) {
      if ((low / 2 & mask) != 0) continue;
      Value& high = pairs[low + 2 * mask];
      const Value got =
          builder.shuffle_xor(select(is_upper, pairs[low], high), static_cast<int>(mask));
      pairs[low] = select(is_upper, got, pairs[low]);
      high = select(is_upper, high, got);
    }
  }
  return pairs;
}

}  // namespace

DirectEpilogue::DirectEpilogue(Corner corner, const Value& first_row, int bands,
                               int spare_registers)
    : corner_(std::move(corner)),
      kernel_(corner_.batch.kernel()),
      first_row_(first_row),
      rows_(2 * bands),
      lanes_(kernel_.width == 1 ? 2 : 1),
      run_(kernel_.width * lanes_),
      count_(rows_ * lanes_ *
             static_cast<int>(checked::ceil_div(kernel_.block_columns(), quad * run_))) {
  const int ahead =
      std::clamp(spare_registers / registers_for_loads(corner_.batch, rows_), 1, count_);
  for (int number = 0; number < ahead; ++number) load(number);
}

/// A vector past the edge loads what the last one does.
void DirectEpilogue::load(int number) {
  Builder& builder = corner_.batch.builder();
  BodyEmitter element = corner_.batch;
  Value is_within = builder.constant(Scalar::integer(DType::Bool, 1));
  const auto place = [&](Role role, Value position, bool is_sure, int length) {
    const Loop& loop = kernel_.loop(role);
    if (!is_sure) {
      const Value last = element.index(loop.extent - length);
      is_within = is_within & (position <= last);
      position = codegen::min(position, last);
    }
    element = element.with(loop.variable, position);
  };
  const int row = number % rows_;
  const int below = row / 2 * group_warps * fragment_rows + row % 2 * 8;
  place(Role::Row, corner_.row + builder.to_index(first_row_ + (builder.lane() >> 2)) + below,
        divide_exactly(kernel_.loop(Role::Row).extent, kernel_.tile().rows).has_value(), 1);
  const int run = number / rows_ / lanes_;
  const int columns = kernel_.block_columns();
  const Value own = corner_.column + builder.to_index((builder.lane() & (quad - 1)) * run_);
  place(Role::Column, own + (run * quad * run_ + number / rows_ % lanes_),
        divide_exactly(kernel_.loop(Role::Column).extent, columns) &&
            (run + 1) * quad * run_ <= columns,
        kernel_.width);
  pending_.push_back({ResultVector(element), is_within});
  pending_.back().vector.load_ahead();
}

/// This lane's run of those that start at `first_column` of the tile.
Values DirectEpilogue::gather(const Values& sums, int row, int first_column) const {
  const int fragments = kernel_.tile().columns / fragment_columns;
  Values run;
  for (int i = 0; i < run_; ++i) {
    // Only attention's tile may end within a piece, and there the result does too.
    const int fragment = std::min(first_column / fragment_columns + i / 2, fragments - 1);
    run.push_back(sums[(row / 2 * fragments + fragment) * fragment_size + row % 2 * 2 + i % 2]);
  }
  return run_ == 2 || kernel_.tile().is_interleaved ? run : transpose_pairs(run);
}

void DirectEpilogue::finish(const Values& sums) {
  const auto ahead = static_cast<int>(pending_.size());
  const int columns = kernel_.block_columns();
  for (int number = 0; number < count_; ++number) {
    std::vector<Values> halves;
    for (int half = 0; half < kernel_.tile().columns; half += columns) {
      const Values run = gather(sums, number % rows_, half + number / rows_ / lanes_ * quad * run_);
      halves.push_back(part_of(run, number / rows_ % lanes_, kernel_.width));
    }
    Pending& next = pending_.front();
    corner_.batch.builder().when(
        next.is_within, [&] { next.vector.finish([&](int half) { return halves[half]; }); });
    pending_.pop_front();
    if (number + ahead < count_) load(number + ahead);
    if (kernel_.body.size() > longest_interleaved_body)
      corner_.batch.builder().forbid_interleaving();
  }
}

}  // namespace vitrify::cuda

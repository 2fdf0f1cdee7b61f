#include "cuda/emit/ring.h"

namespace vitrify::cuda {

using codegen::Value;
using codegen::Values;

namespace {

constexpr int mbarrier_bytes = 8;

}  // namespace

Ring::Ring(Builder& builder, const ScheduledKernel& kernel, int stage_bytes, int readers,
           int other_barriers)
    : builder_(builder), stages_(kernel.tile().stages), stage_bytes_(stage_bytes) {
  const int barriers = 2 * stages_ + other_barriers;
  start_ = builder.shared_memory(stages_ * stage_bytes + barriers * mbarrier_bytes);
  builder.when(equal(builder.uniform_warp(), 0), [&] {
    builder.in_one_lane([&] {
      for (int map = 0; map < std::ssize(kernel.maps); ++map) builder.prefetch_map(map);
      for (int i = 0; i < barriers; ++i)
        builder.create_mbarrier(barrier(builder.number(i)), i < stages_ ? 1 : readers);
      builder.publish_copies();
    });
  });
  builder.barrier();
}

Value Ring::barrier(const Value& number) const {
  return start_ + number * mbarrier_bytes + stages_ * stage_bytes_;
}

Ring::Use Ring::use(const Value& n) const {
  const Value lap = unsigned_div(n, stages_);
  return {n - lap * stages_, lap & 1};
}

Ring::Use Ring::next(const Use& use) const {
  const Value wraps = equal(use.stage, stages_ - 1);
  return {select(wraps, 0, use.stage + 1), select(wraps, use.parity ^ 1, use.parity)};
}

Value Ring::start_of(const Use& use) const { return start_ + use.stage * stage_bytes_; }

Value Ring::other_barrier(const Value& number) const { return barrier(number + 2 * stages_); }

void Ring::wait_until_free(const Use& use) const {
  builder_.wait_for_phase(barrier(use.stage + stages_), use.parity ^ 1);
}

void Ring::announce(const Use& use, const Value& bytes) const {
  builder_.arrive_and_announce(barrier(use.stage), bytes);
}

void Ring::copy(const Use& use, int offset, int map, BodyEmitter box) const {
  const TensorMap& own = box.kernel().maps[map];
  Values coordinates;
  Values taps;
  for (const TensorMap::Axis& axis : own.axes)
    coordinates.push_back(convert(box.index(axis.coordinate), DType::I32));
  for (const TensorMap::Window& window : own.windows)
    taps.push_back(convert(box.index(window.tap), DType::I16));
  builder_.copy_box(start_of(use) + offset, map, coordinates, taps, barrier(use.stage));
}

void Ring::wait(const Use& use) const { builder_.wait_for_phase(barrier(use.stage), use.parity); }

void Ring::release(const Use& use) const { builder_.arrive_as_warp(barrier(use.stage + stages_)); }

}  // namespace vitrify::cuda

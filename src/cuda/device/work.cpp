#include "cuda/device/work.h"

namespace vitrify::cuda {

api::KernelNode Work::as_node(std::vector<void*>& pointers) const {
  pointers.clear();
  // NOLINTNEXTLINE(*-const-cast): the driver only reads them
  for (const int64_t& argument : arguments) pointers.push_back(const_cast<int64_t*>(&argument));
  return {function,
          {blocks, 1, 1},
          {static_cast<unsigned>(kernel->threads), 1, 1},
          static_cast<unsigned>(kernel->shared_bytes),
          pointers.data()};
}

Marker::Marker(const Card& card, bool is_timed) : card_(card) {
  driver().create_event(&event_, is_timed ? 0 : api::event_without_timing);
}

Marker::~Marker() {
  release_on(card_, [&] { driver().destroy_event(event_); });
}

void release_on(const Card& card, const std::function<void()>& release) noexcept {
  if (!is_driver_started()) return;
  try {
    const Card::Current current(card);
    const DespiteCaptures allowed;
    release();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it went with its context
  }
}

}  // namespace vitrify::cuda

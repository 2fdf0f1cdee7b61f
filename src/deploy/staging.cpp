#include "deploy/staging.h"

#include <algorithm>

namespace vitrify::deploy {
namespace {

/// From a tensor's lowest address to just past its highest.
struct Span {
  intptr_t begin = 0;
  intptr_t end = 0;

  bool overlaps(const Span& other) const { return begin < other.end && other.begin < end; }
};

Span span_of(const file::View& view) {
  if (std::ranges::count(view.shape, 0) > 0) return {};
  const auto start = reinterpret_cast<intptr_t>(view.data);
  Span span{start, start + size_in_bytes(view.dtype)};
  for (size_t axis = 0; const int64_t step : view.steps()) {
    (step < 0 ? span.begin : span.end) += step * (view.shape[axis++] - 1);
  }
  return span;
}

}  // namespace

std::vector<void*> Staging::enter() {
  std::vector<Span> spans;
  for (const Tensor& tensor : tensors_) spans.push_back(span_of(*tensor.view));
  std::vector<void*> addresses;
  for (Tensor& tensor : tensors_) {
    const file::View& view = *tensor.view;
    const auto overlaps = std::bind_front(&Span::overlaps, spans[addresses.size()]);
    // One of the spans is its own.
    if (!view.is_dense() ||
        (tensor.use != Use::Read && std::ranges::count_if(spans, overlaps) > 1)) {
      copies_.push_back(std::make_unique<cpu::Block>(file::count_bytes(view.dtype, view.shape)));
      tensor.copy = copies_.back()->data();
      if (tensor.use != Use::Write) copy_elements(view, {view.dtype, view.shape, {}, tensor.copy});
    }
    addresses.push_back(tensor.copy != nullptr ? tensor.copy : view.data);
  }
  return addresses;
}

void Staging::leave() const {
  for (const auto& [view, use, copy] : tensors_) {
    if (copy != nullptr && use != Use::Read)
      copy_elements({view->dtype, view->shape, {}, copy}, *view);
  }
}

}  // namespace vitrify::deploy

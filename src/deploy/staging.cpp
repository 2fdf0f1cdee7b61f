#include "deploy/staging.h"

#include <algorithm>

#include "cpu/device/memory.h"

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
    tensor.is_on_card = spans[addresses.size()].end != 0 && site_.is_on_card(view.data);
    const bool is_usable =
        !site_.ordinal() ||
        (tensor.is_on_card && reinterpret_cast<uintptr_t>(view.data) % cuda::chunk_bytes == 0);
    // One of the spans is its own.
    if (!is_usable || !view.is_dense() ||
        (tensor.use != Use::Read && std::ranges::count_if(spans, overlaps) > 1)) {
      tensor.copy = device_.allocate(file::count_bytes(view.dtype, view.shape));
      if (tensor.use != Use::Write) transfer(tensor, true);
    }
    addresses.push_back(tensor.copy ? tensor.copy->data() : view.data);
  }
  return addresses;
}

void Staging::leave() const {
  bool is_lent = false;
  for (const Tensor& tensor : tensors_) {
    if (tensor.copy && tensor.use != Use::Read) transfer(tensor, false);
    is_lent |= !tensor.is_on_card && span_of(*tensor.view).end != 0;
  }
  if (is_lent) device_.wait();
}

void Staging::transfer(const Tensor& tensor, bool is_inward) const {
  file::View view = *tensor.view;
  const auto bytes = static_cast<size_t>(file::count_bytes(view.dtype, view.shape));
  const auto move = [&](void* outer, void* inner, size_t count) {
    is_inward ? device_.copy(inner, outer, count) : device_.copy(outer, inner, count);
  };
  const auto rearrange = [&](void* row_major) {
    const file::View plain{view.dtype, view.shape, {}, row_major};
    is_inward ? copy_elements(view, plain) : copy_elements(plain, view);
  };
  if (view.is_dense() || bytes == 0) return move(view.data, tensor.copy->data(), bytes);
  if (!site_.ordinal()) return rearrange(tensor.copy->data());

  // Only the host follows strides, so a card's tensor visits it, with all that lies between its
  // elements.
  const Span span = span_of(view);
  const size_t reach = tensor.is_on_card ? span.end - span.begin : 0;
  const intptr_t lead = reinterpret_cast<intptr_t>(view.data) - span.begin;
  std::byte* first = static_cast<std::byte*>(view.data) - lead;
  const cpu::Block whole(reach);
  const cpu::Block plain(bytes);
  device_.copy(whole.data(), first, reach);
  if (tensor.is_on_card) view.data = whole.data() + lead;
  if (!is_inward) move(plain.data(), tensor.copy->data(), bytes);
  device_.wait();
  rearrange(plain.data());
  is_inward ? move(plain.data(), tensor.copy->data(), bytes)
            : device_.copy(first, whole.data(), reach);
  device_.wait();
}

}  // namespace vitrify::deploy

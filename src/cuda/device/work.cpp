#include "cuda/device/work.h"

#include "base/error.h"

namespace vitrify::cuda {
namespace {

api::EncodedMap encode(const TensorMap& map, int64_t slot, std::span<const int64_t> symbols) {
  constexpr size_t most_axes = 5;
  const int bytes = size_in_bytes(map.origin.dtype);
  std::array<uint64_t, most_axes> sizes{};
  std::array<uint64_t, most_axes> strides{};
  std::array<uint32_t, most_axes> box{};
  for (size_t i = 0; const TensorMap::Axis& axis : map.axes) {
    // No box is copied from an empty tensor, but the driver would refuse its map.
    sizes[i] = std::max<int64_t>(axis.size.evaluate(symbols), 1);
    if (sizes[i] > INT32_MAX)
      fail(ErrorKind::Unsupported, "an operand of a product is too large for Hopper's copy engine");
    strides[i] = axis.stride.evaluate(symbols) * bytes;
    box[i++] = axis.box;
  }
  std::array<uint32_t, most_axes> steps{1, 1, 1, 1, 1};
  std::array<int, most_axes> lower{};
  std::array<int, most_axes> upper{};
  for (size_t i = 0; const TensorMap::Window& window : map.windows) {
    lower[i] = window.lower;
    upper[i] = window.upper;
    steps[++i] = window.step;
  }
  api::EncodedMap encoded{};
  const auto call = [&](const auto& function, auto... shape) {
    function(&encoded, bytes == 1 ? api::map_of_bytes : api::map_of_halves, map.axes.size(),
             slot + map.origin.offset.evaluate(symbols) * bytes, sizes.data(), &strides[1],
             shape..., steps.data(), api::map_not_interleaved, api::map_swizzle_128,
             api::map_fetches_128, api::map_fills_zeros);
  };
  if (map.windows.empty()) {
    call(driver().encode_tiles, box.data());
  } else {
    call(driver().encode_windows, lower.data(), upper.data(), box[0], map.pixels);
  }
  return encoded;
}

}  // namespace

api::KernelNode Work::as_node(Parameters& parameters) const {
  auto& [pointers, maps] = parameters;
  pointers.clear();
  maps.clear();
  // NOLINTNEXTLINE(*-const-cast): the driver only reads them
  for (const int64_t& argument : arguments) pointers.push_back(const_cast<int64_t*>(&argument));
  for (const TensorMap& map : kernel->maps) {
    maps.push_back(
        encode(map, arguments[map.origin.slot], std::span(arguments).last(kernel->symbols)));
  }
  for (api::EncodedMap& map : maps) pointers.push_back(&map);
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

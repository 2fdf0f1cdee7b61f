#include "text.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <vector>

#include "base/error.h"
#include "base/text.h"

namespace vitrify::run {
namespace {

/// As many as fit on a line.
constexpr size_t shown_elements = 8;

template <typename T>
T load(const std::byte* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

float widen_float16(uint16_t bits) {
  const int exponent = (bits >> 10) & 31;
  const auto fraction = static_cast<float>(bits & 1023);
  const float magnitude = exponent == 31  ? (fraction == 0 ? INFINITY : NAN)
                          : exponent == 0 ? std::ldexp(fraction, -24)
                                          : std::ldexp(1024 + fraction, exponent - 25);
  return (bits >> 15) != 0 ? -magnitude : magnitude;
}

std::string describe_element(DType dtype, const std::byte* address) {
  const auto real = [](double value) { return fmt::format("{:.6g}", value); };
  switch (dtype) {
    case DType::Bool: return load<uint8_t>(address) != 0 ? "true" : "false";
    case DType::U8: return std::to_string(load<uint8_t>(address));
    case DType::I8: return std::to_string(load<int8_t>(address));
    case DType::I16: return std::to_string(load<int16_t>(address));
    case DType::I32: return std::to_string(load<int32_t>(address));
    case DType::I64: return std::to_string(load<int64_t>(address));
    case DType::F16: return real(widen_float16(load<uint16_t>(address)));
    case DType::BF16: return real(std::bit_cast<float>(uint32_t{load<uint16_t>(address)} << 16));
    case DType::F32: return real(load<float>(address));
    case DType::F64: return real(load<double>(address));
  }
  fail(ErrorKind::Internal, "internal error: an unknown dtype");
}

}  // namespace

std::string describe_type(const deploy::Port& port) {
  return fmt::format("{}[{}]", name(port.type.dtype), join(port.dimensions, ", ", std::identity()));
}

std::string describe_bytes(int64_t bytes) {
  const auto amount = static_cast<double>(bytes);
  if (amount >= 0x1p30) return fmt::format("{:.2f} GiB", amount / 0x1p30);
  if (amount >= 0x1p20) return fmt::format("{:.1f} MiB", amount / 0x1p20);
  if (amount >= 0x1p10) return fmt::format("{:.1f} KiB", amount / 0x1p10);
  return describe_count(bytes, "byte");
}

std::string describe_seconds(double seconds) {
  if (seconds >= 1) return fmt::format("{:.2f} s", seconds);
  if (seconds >= 1e-3) return fmt::format("{:.2f} ms", seconds * 1e3);
  return fmt::format("{:.2f} us", seconds * 1e6);
}

std::string describe_count(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string describe_elements(const file::Array& array) {
  const size_t width = size_in_bytes(array.dtype);
  const size_t count = array.bytes.size() / width;
  std::vector<std::string> words;
  for (size_t i = 0; i < std::min(count, shown_elements); ++i) {
    words.push_back(describe_element(array.dtype, array.bytes.data() + i * width));
  }
  if (count > shown_elements) words.emplace_back("...");
  return join(words, " ", std::identity());
}

}  // namespace vitrify::run

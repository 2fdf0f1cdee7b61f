#include "base/dtype.h"

#include <array>
#include <bit>
#include <limits>

#include "base/error.h"

namespace vitrify {
namespace {

struct Row {
  std::string_view name;
  int bytes;
};

constexpr std::array<Row, 10> rows{{{"bool", 1},
                                    {"uint8", 1},
                                    {"int8", 1},
                                    {"int16", 2},
                                    {"int32", 4},
                                    {"int64", 8},
                                    {"float16", 2},
                                    {"bfloat16", 2},
                                    {"float32", 4},
                                    {"float64", 8}}};

constexpr double infinity = std::numeric_limits<double>::infinity();

int unused_bits(DType dtype) { return 64 - 8 * size_in_bytes(dtype); }

}  // namespace

std::string_view name(DType dtype) { return rows.at(static_cast<size_t>(dtype)).name; }

int size_in_bytes(DType dtype) { return rows.at(static_cast<size_t>(dtype)).bytes; }

std::optional<DType> dtype_named(std::string_view name) {
  for (size_t i = 0; i < rows.size(); ++i) {
    if (rows[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

Scalar Scalar::integer(DType dtype, int64_t value) {
  if (dtype == DType::F64) return real(dtype, static_cast<double>(value));
  if (is_float(dtype)) return real(dtype, static_cast<float>(value));
  if (dtype == DType::Bool) return {dtype, value != 0};
  if (dtype == DType::U8) return {dtype, value & 0xff};
  return {dtype, (value << unused_bits(dtype)) >> unused_bits(dtype)};
}

Scalar Scalar::real(DType dtype, double value) {
  if (dtype == DType::Bool) return {dtype, value != 0};
  if (is_integer(dtype)) {
    require(value >= -0x1p63 && value < 0x1p63, "{} does not fit in {}", value, name(dtype));
    return integer(dtype, static_cast<int64_t>(value));
  }
  if (dtype == DType::F32) value = static_cast<float>(value);
  return {dtype, std::bit_cast<int64_t>(value)};
}

Scalar Scalar::lowest(DType dtype) {
  if (is_float(dtype)) return real(dtype, -infinity);
  return {dtype, is_signed_integer(dtype) ? INT64_MIN >> unused_bits(dtype) : 0};
}

Scalar Scalar::highest(DType dtype) {
  if (is_float(dtype)) return real(dtype, infinity);
  return is_signed_integer(dtype) ? Scalar(dtype, INT64_MAX >> unused_bits(dtype))
                                  : integer(dtype, -1);
}

int64_t Scalar::as_integer() const {
  return is_float(dtype_) ? real(DType::I64, as_real()).bits_ : bits_;
}

double Scalar::as_real() const {
  return is_float(dtype_) ? std::bit_cast<double>(bits_) : static_cast<double>(bits_);
}

std::string Scalar::to_string() const {
  if (dtype_ == DType::F32) return fmt::format("{}", static_cast<float>(as_real()));
  return is_float(dtype_) ? fmt::format("{}", as_real()) : fmt::format("{}", bits_);
}

}  // namespace vitrify

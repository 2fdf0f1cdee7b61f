#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace vitrify {

/// An element type. In memory a `Bool` is one byte, and any byte but zero is true.
enum class DType : uint8_t { Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64 };

/// PyTorch's and NumPy's name, such as "float32".
std::string_view name(DType dtype);
std::optional<DType> dtype_named(std::string_view name);
int size_in_bytes(DType dtype);

constexpr bool is_float(DType dtype) { return dtype >= DType::F16; }
constexpr bool is_integer(DType dtype) { return dtype != DType::Bool && !is_float(dtype); }
constexpr bool is_signed_integer(DType dtype) { return is_integer(dtype) && dtype != DType::U8; }
/// 16-bit floats are for storage: they are cast, selected and moved, never computed with.
constexpr bool is_half(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }

/// One element of a given type. Scalars compare by their bits, so NaN equals itself.
class Scalar {
 public:
  /// Integers wrap to the type. A float32 rounds here, a 16-bit float when code is generated.
  static Scalar integer(DType dtype, int64_t value);
  /// For an integer type the value is truncated, and must fit in 64 bits.
  static Scalar real(DType dtype, double value);
  /// The ends of the type's range: the infinities for a float.
  static Scalar lowest(DType dtype);
  static Scalar highest(DType dtype);

  DType dtype() const { return dtype_; }
  int64_t as_integer() const;
  double as_real() const;
  std::string to_string() const;

  auto operator<=>(const Scalar&) const = default;

 private:
  Scalar(DType dtype, int64_t bits) : dtype_(dtype), bits_(bits) {}

  DType dtype_;
  int64_t bits_;
};

}  // namespace vitrify

#include "aten/arguments.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <tuple>

namespace vitrify::aten {
namespace {

template <typename T>
const T& held(const Argument& argument, std::string_view expected) {
  const T* value = std::get_if<T>(&argument.value);
  require(value != nullptr, "an argument is not {}", expected);
  return *value;
}

/// The narrowest dtype that holds both. A float is taken to hold any integer.
DType promote(DType a, DType b) {
  const auto [low, high] = std::minmax(a, b);
  if (low == DType::U8 && high == DType::I8) return DType::I16;
  if (low == DType::F16 && high == DType::BF16) return DType::F32;
  return high;
}

/// What decides promotion. Of two operands of one category (bool, integer or float), a tensor
/// with dimensions outranks one without, which outranks a Python number.
struct Standing {
  int category;
  int priority;
  DType dtype;
};

Standing standing(const Site& site, const Argument& argument) {
  if (const auto* value = std::get_if<Value>(&argument.value)) {
    const DType dtype = site.graph.dtype(*value);
    return {is_float(dtype) ? 2 : is_integer(dtype), site.graph.rank(*value) > 0 ? 2 : 1, dtype};
  }
  if (std::holds_alternative<double>(argument.value)) return {2, 0, DType::F32};
  if (std::holds_alternative<bool>(argument.value)) return {0, 0, DType::Bool};
  return {1, 0, DType::I64};
}

/// `torch.result_type`.
DType result_type(const Standing& a, const Standing& b) {
  const auto order = std::tie(a.category, a.priority) <=> std::tie(b.category, b.priority);
  if (order == 0) return promote(a.dtype, b.dtype);
  return order > 0 ? a.dtype : b.dtype;
}

void require_fit(const Operand& operand, DType dtype) {
  const std::optional<Scalar> scalar = operand.scalar(DType::F64);
  if (!scalar || dtype == DType::Bool) return;
  const double number = scalar->as_real();
  const bool fits =
      is_float(dtype)
          ? !std::isfinite(number) || std::abs(number) <= largest_finite(dtype)
          : number >= Scalar::lowest(dtype).as_real() && number <= Scalar::highest(dtype).as_real();
  support_only(fits, "{} does not fit in {}", number, name(dtype));
}

}  // namespace

const Type& Site::traced() const {
  const auto used = std::ranges::find_if(call.results, &std::optional<Type>::has_value);
  expect(used != call.results.end(), "a call that is lowered has a result in use");
  return **used;
}

Tensor Site::full(const Operand& fill) const {
  return fill.to(graph, traced().dtype).broadcast(traced().shape);
}

Tensor read(const Site& site, const Argument& argument, As<Tensor>) {
  return {site.graph, held<Value>(argument, "a tensor")};
}

Wide read(const Site& site, const Argument& argument, As<Wide>) {
  return {read(site, argument, As<Tensor>{}).widen()};
}

Promoted read(const Site& site, const Argument& argument, As<Promoted>) {
  return {read(site, argument, As<Operand>{}).to(site.graph, site.traced().dtype).widen()};
}

Precise read(const Site& site, const Argument& argument, As<Precise>) {
  const Operand operand = read(site, argument, As<Operand>{});
  if (operand.tensor() && operand.tensor()->rank() > 0) {
    return {read(site, argument, As<Promoted>{})};
  }
  return {operand.to(site.graph, widened(site.traced().dtype))};
}

Compared read(const Site& site, const Argument& argument, As<Compared>) {
  const std::vector<Argument>& arguments = site.call.arguments;
  require(arguments.size() >= 2, "a comparison needs two arguments");
  const DType common = result_type(standing(site, arguments[0]), standing(site, arguments[1]));
  return {read(site, argument, As<Operand>{}).to(site.graph, common).widen()};
}

Stored read(const Site& site, const Argument& argument, As<Stored>) {
  const Operand operand = read(site, argument, As<Operand>{});
  require_fit(operand, site.traced().dtype);
  return {operand.to(site.graph, site.traced().dtype)};
}

Truth read(const Site& site, const Argument& argument, As<Truth>) {
  return {read(site, argument, As<Operand>{}).to(site.graph, DType::Bool)};
}

Operand read(const Site& site, const Argument& argument, As<Operand>) {
  if (const auto* value = std::get_if<Value>(&argument.value)) return Tensor(site.graph, *value);
  if (const auto* real = std::get_if<double>(&argument.value)) return *real;
  if (const auto* truth = std::get_if<bool>(&argument.value)) return *truth;
  return held<Extent>(argument, "a tensor or a number");
}

Scalar read(const Site& site, const Argument& argument, As<Scalar>) {
  const Operand operand = read(site, argument, As<Operand>{});
  require_fit(operand, site.traced().dtype);
  const std::optional<Scalar> scalar = operand.scalar(site.traced().dtype);
  support_only(scalar.has_value(), "a number must be known when compiling");
  return *scalar;
}

Extent read(const Site& /*site*/, const Argument& argument, As<Extent>) {
  if (const auto* truth = std::get_if<bool>(&argument.value)) return *truth;
  return held<Extent>(argument, "an integer");
}

int64_t read(const Site& site, const Argument& argument, As<int64_t>) {
  return known(read(site, argument, As<Extent>{}), "an argument");
}

double read(const Site& site, const Argument& argument, As<double>) {
  if (const auto* real = std::get_if<double>(&argument.value)) return *real;
  return static_cast<double>(read(site, argument, As<int64_t>{}));
}

bool read(const Site& site, const Argument& argument, As<bool>) {
  return read(site, argument, As<int64_t>{}) != 0;
}

std::string read(const Site& /*site*/, const Argument& argument, As<std::string>) {
  return held<std::string>(argument, "a string");
}

int64_t known(const Extent& extent, std::string_view what) {
  if (!extent.is_constant()) {
    fail(ErrorKind::Unsupported, "{} must be known when compiling, but is {}", what,
         extent.to_string());
  }
  return extent.constant_term();
}

double largest_finite(DType dtype) {
  switch (dtype) {
    case DType::F16: return 0x1.ffcp15;
    case DType::BF16: return 0x1.fep127;
    case DType::F32: return std::numeric_limits<float>::max();
    default: return std::numeric_limits<double>::max();
  }
}

Integers for_each_axis(const Integers& values, int axes) {
  if (values.size() == 1) return Integers(axes, values.front());
  require(std::ssize(values) == axes, "{} values were given for {} axes", values.size(), axes);
  return values;
}

}  // namespace vitrify::aten

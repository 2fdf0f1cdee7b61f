#pragma once

#include <optional>
#include <string>
#include <vector>

#include "aten/lower.h"
#include "aten/tensor.h"
#include "base/error.h"

/// A lowering's parameters follow its operation's schema. Their types say how each argument is
/// read, which is where PyTorch's rules of promotion live.
namespace vitrify::aten {

/// The call that is being lowered.
struct Site {
  Graph& graph;
  const Call& call;

  bool uses(size_t result) const { return result < call.results.size() && call.results[result]; }
  /// What PyTorch traced for the first result that is used.
  const Type& traced() const;
  /// A tensor of the traced type, to which `fill` is broadcast.
  Tensor full(const Operand& fill) const;
};

/// A tensor in its own dtype, widened if that is a 16-bit float.
struct Wide : Tensor {};
/// A tensor or number converted to the result's dtype, then widened.
struct Promoted : Tensor {};
/// As `Promoted`, but a scalar is not first rounded to 16 bits, as for eager's factors and slopes.
struct Precise : Tensor {};
/// A tensor or number converted to the dtype common to the first two arguments, then widened.
struct Compared : Tensor {};
/// A tensor or number converted to the result's dtype. A number must fit, or eager would raise.
struct Stored : Tensor {};
/// Whether a tensor or number is not zero.
struct Truth : Tensor {};
/// An argument that has no bearing on the results.
struct Ignored {};

template <typename T>
struct As {};

Tensor read(const Site& site, const Argument& argument, As<Tensor>);
Wide read(const Site& site, const Argument& argument, As<Wide>);
Promoted read(const Site& site, const Argument& argument, As<Promoted>);
Precise read(const Site& site, const Argument& argument, As<Precise>);
Compared read(const Site& site, const Argument& argument, As<Compared>);
Stored read(const Site& site, const Argument& argument, As<Stored>);
Truth read(const Site& site, const Argument& argument, As<Truth>);
Operand read(const Site& site, const Argument& argument, As<Operand>);
/// A number of the result's dtype, in which it must fit.
Scalar read(const Site& site, const Argument& argument, As<Scalar>);
Extent read(const Site& site, const Argument& argument, As<Extent>);
int64_t read(const Site& site, const Argument& argument, As<int64_t>);
double read(const Site& site, const Argument& argument, As<double>);
bool read(const Site& site, const Argument& argument, As<bool>);
std::string read(const Site& site, const Argument& argument, As<std::string>);
inline Ignored read(const Site& /*site*/, const Argument& /*argument*/, As<Ignored>) { return {}; }

template <typename T>
std::optional<T> read(const Site& site, const Argument& argument, As<std::optional<T>>) {
  if (std::holds_alternative<std::monostate>(argument.value)) return std::nullopt;
  return read(site, argument, As<T>{});
}

/// None is the empty list, and anything else but a list is a list of one.
template <typename T>
std::vector<T> read(const Site& site, const Argument& argument, As<std::vector<T>>) {
  if (std::holds_alternative<std::monostate>(argument.value)) return {};
  const auto* list = std::get_if<std::vector<Argument>>(&argument.value);
  if (list == nullptr) return {read(site, argument, As<T>{})};
  std::vector<T> items;
  for (const Argument& item : *list) items.push_back(read(site, item, As<T>{}));
  return items;
}

/// Refuses a call for which the lowering would not give eager's answer.
template <typename... Args>
void support_only(bool condition, fmt::format_string<Args...> reason, Args&&... args) {
  if (!condition) fail(ErrorKind::Unsupported, reason, std::forward<Args>(args)...);
}

/// The value of an extent that must be known when compiling.
int64_t known(const Extent& extent, std::string_view what);

/// Of a float dtype.
double largest_finite(DType dtype);

/// An `int[n]` argument, where one entry stands for all.
Integers for_each_axis(const Integers& values, int axes);

}  // namespace vitrify::aten

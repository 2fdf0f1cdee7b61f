#include "cpu/device/symbols.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "cpu/device/sorting.h"

namespace vitrify::cpu {
namespace {

struct Symbol {
  std::string_view name;
  void* address;
};

template <typename Signature>
Symbol symbol(std::string_view name, Signature* function) {
  return {name, reinterpret_cast<void*>(function)};
}

}  // namespace

void* find_symbol(std::string_view name) {
#define VITRIFY_UNARY(fn) symbol<double(double)>(#fn, ::fn), symbol<float(float)>(#fn "f", ::fn##f)
#define VITRIFY_BINARY(fn) \
  symbol<double(double, double)>(#fn, ::fn), symbol<float(float, float)>(#fn "f", ::fn##f)
  static const std::array table{
      VITRIFY_UNARY(exp), VITRIFY_UNARY(expm1), VITRIFY_UNARY(log), VITRIFY_UNARY(log1p),
      VITRIFY_UNARY(sin), VITRIFY_UNARY(cos), VITRIFY_UNARY(tan), VITRIFY_UNARY(asin),
      VITRIFY_UNARY(acos), VITRIFY_UNARY(atan), VITRIFY_UNARY(sinh), VITRIFY_UNARY(cosh),
      VITRIFY_UNARY(tanh), VITRIFY_UNARY(asinh), VITRIFY_UNARY(acosh), VITRIFY_UNARY(atanh),
      VITRIFY_UNARY(erf), VITRIFY_UNARY(erfc), VITRIFY_BINARY(atan2), VITRIFY_BINARY(fmod),
      VITRIFY_BINARY(pow), symbol("sort_stably", sort_stably), symbol("sort_by_key", sort_by_key),
      symbol("select_least", select_least),
      // LLVM may call these of its own accord.
      symbol("memcpy", std::memcpy), symbol("memmove", std::memmove),
      symbol("memset", std::memset)};
#undef VITRIFY_UNARY
#undef VITRIFY_BINARY
  const auto* found = std::ranges::find(table, name, &Symbol::name);
  return found == table.end() ? nullptr : found->address;
}

}  // namespace vitrify::cpu

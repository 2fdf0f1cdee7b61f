#include "aten/table.h"

#include <algorithm>

namespace vitrify::aten {
namespace {

/// "relu" is "aten.relu.default", and "prims::iota" is "prims.iota.default".
std::string full_name(std::string_view name) {
  std::string_view space = "aten";
  if (const size_t colons = name.find("::"); colons != std::string_view::npos) {
    space = name.substr(0, colons);
    name.remove_prefix(colons + 2);
  }
  const bool has_overload = name.find('.') != std::string_view::npos;
  return fmt::format("{}.{}{}", space, name, has_overload ? "" : ".default");
}

}  // namespace

void Table::insert(std::string_view names, const Lowering& lowering) {
  while (!names.empty()) {
    const std::string_view name = names.substr(0, names.find(' '));
    expect(entries_.emplace(full_name(name), lowering).second, "an operation has one lowering");
    names.remove_prefix(std::min(name.size() + 1, names.size()));
  }
}

}  // namespace vitrify::aten

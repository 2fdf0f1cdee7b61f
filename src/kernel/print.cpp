#include "kernel/print.h"

#include <array>

namespace vitrify {
namespace {

std::string print(const Access& access) {
  return fmt::format("{} b{}[{}]", name(access.dtype), access.slot, access.offset.to_string());
}

std::string print(const instruction::Load& load) { return "load " + print(load.access); }
std::string print(const instruction::Constant& constant) { return constant.value.to_string(); }
std::string print(const instruction::Index& index) { return "index " + index.value.to_string(); }
std::string print(const instruction::Result& /*result*/) { return "result"; }
std::string print(const instruction::Score& /*score*/) { return "score"; }
std::string print(const instruction::Apply& apply) {
  return std::string(info(apply.function).name);
}

std::string print(const instruction::Bind& bind) {
  return fmt::format("bind i{} < {} to", bind.variable, bind.bound.to_string());
}

std::string print(const instruction::Reduce& reduce) {
  return fmt::format("reduce {}", info(reduce.function).name);
}

}  // namespace

std::string to_string(const Loop& loop, std::span<const std::string_view> target_roles) {
  constexpr std::array<std::string_view, static_cast<size_t>(Role::OfTarget)> roles{
      "parallel", "reduced", "row", "column", "depth", "key", "serial"};
  const auto role = static_cast<size_t>(loop.role);
  return fmt::format("{} i{} < {}",
                     role < roles.size() ? roles[role] : target_roles[role - roles.size()],
                     loop.variable, loop.extent.to_string());
}

std::string print_form(const Computation& kernel) {
  if (const auto* sort = kernel.as<form::Sort>()) {
    return fmt::format(", keys %{}, {}, order {}", sort->key,
                       sort->descending ? "descending" : "ascending",
                       static_cast<int>(sort->order));
  }
  const auto* attention = kernel.as<form::Attention>();
  if (attention == nullptr) return "";
  std::string text = fmt::format(", scores %{}", attention->score);
  if (attention->bias >= 0) text += fmt::format(", bias %{}", attention->bias);
  if (attention->zeros_if_blind) text += ", zeros if blind";
  if (attention->causal) text += ", causal";
  return text;
}

std::string print_body(const Computation& kernel) {
  std::string text;
  for (const Access& access : kernel.operands) text += "  operand " + print(access) + '\n';
  for (const auto& [index, bound] : kernel.guards) {
    text += fmt::format("  zero unless 0 <= {} < {}\n", index.to_string(), bound.to_string());
  }
  for (size_t i = 0; i < kernel.body.size(); ++i) {
    const Instruction& step = kernel.body[i];
    text += fmt::format("  %{}: {} = {}", i, name(step.dtype),
                        std::visit([](const auto& held) { return print(held); }, step.operation));
    for (const int operand : step.operands) text += fmt::format(" %{}", operand);
    text += '\n';
  }
  for (const Store& store : kernel.stores) {
    text += fmt::format("  store {} = %{}\n", print(store.access), store.value);
  }
  return text;
}

}  // namespace vitrify

#include "kernel/kernel.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"

namespace vitrify {
namespace {

template <typename AnyKernel, typename Visit>
void visit_indices(AnyKernel& kernel, const Visit& visit) {
  for (auto& access : kernel.operands) visit(access.offset);
  for (auto& guard : kernel.guards) visit(guard.index);
  for (auto& step : kernel.body) {
    if (auto* load = std::get_if<instruction::Load>(&step.operation)) visit(load->access.offset);
    if (auto* index = std::get_if<instruction::Index>(&step.operation)) visit(index->value);
  }
  for (auto& store : kernel.stores) visit(store.access.offset);
}

}  // namespace

void Computation::for_each_access(const std::function<void(Access&)>& visit) {
  std::ranges::for_each(operands, visit);
  for (Instruction& step : body) {
    if (auto* load = std::get_if<instruction::Load>(&step.operation)) visit(load->access);
  }
  for (Store& store : stores) visit(store.access);
}

std::vector<Access> Computation::accesses() const {
  std::vector<Access> all = operands;
  for (const Instruction& step : body) {
    if (const auto* load = step.as<instruction::Load>()) all.push_back(load->access);
  }
  for (const Store& store : stores) all.push_back(store.access);
  return all;
}

void Computation::for_each_index(const std::function<void(Extent&)>& visit) {
  visit_indices(*this, visit);
}

void Computation::for_each_index(const std::function<void(const Extent&)>& visit) const {
  visit_indices(*this, visit);
}

std::vector<std::set<int>> Computation::dependences_on(const std::vector<Loop>& loops) const {
  std::vector<std::set<int>> all;
  for (const Instruction& step : body) {
    std::set<int> variables;
    for (const int operand : step.operands)
      variables.insert(all[operand].begin(), all[operand].end());
    const auto* load = step.as<instruction::Load>();
    const auto* index = step.as<instruction::Index>();
    const bool from_template = step.as<instruction::Result>() || step.as<instruction::Score>();
    for (const Loop& each : loops) {
      if (from_template || (load && load->access.offset.depends_on(each.variable)) ||
          (index && index->value.depends_on(each.variable))) {
        variables.insert(each.variable);
      }
      if (step.as<instruction::Reduce>() && each.role == Role::Reduced) {
        variables.erase(each.variable);
      }
    }
    all.push_back(std::move(variables));
  }
  return all;
}

std::vector<int> Computation::passes_before() const {
  std::vector<int> passes;
  for (const Instruction& step : body) {
    int most = 0;
    for (const int operand : step.operands) most = std::max(most, passes[operand]);
    passes.push_back(step.as<instruction::Reduce>() ? most + 1 : most);
  }
  return passes;
}

std::optional<std::pair<int, int>> Computation::reduced_range() const {
  const int reduction = find<instruction::Reduce>();
  if (reduction < 0 || body[reduction].operands.size() == 1) return std::nullopt;
  return std::pair(body[reduction].operands[1], body[reduction].operands[2]);
}

Extent terms_with(const Extent& offset, const std::vector<int>& variables) {
  std::vector<Term> terms;
  for (const Term& term : offset.terms()) {
    const Extent alone = Extent::sum(0, {term});
    if (std::ranges::any_of(variables, [&](int variable) { return alone.depends_on(variable); })) {
      terms.push_back(term);
    }
  }
  return Extent::sum(0, std::move(terms));
}

std::optional<Extent> stride_along(const Extent& offset, int variable) {
  const Extent moving = terms_with(offset, {variable});
  std::vector<Term> terms(moving.terms().begin(), moving.terms().end());
  for (Term& term : terms) {
    const auto factor = std::ranges::find_if(term.factors, [&](const AtomPointer& atom) {
      return atom->kind == Atom::Kind::Variable && atom->id == variable;
    });
    if (factor == term.factors.end()) return std::nullopt;
    term.factors.erase(factor);
  }
  const Extent stride = Extent::sum(0, std::move(terms));
  return stride.has_variables() ? std::nullopt : std::optional(stride);
}

}  // namespace vitrify

#include "plan/kernel.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "base/text.h"

namespace vitrify::plan {
namespace {

template <typename AnyKernel, typename Visit>
void visit_indices(AnyKernel& kernel, const Visit& visit) {
  for (auto& access : kernel.operands) visit(access.offset);
  for (auto& step : kernel.body) {
    if (auto* load = std::get_if<instruction::Load>(&step.operation)) visit(load->access.offset);
    if (auto* index = std::get_if<instruction::Index>(&step.operation)) visit(index->value);
  }
  for (auto& store : kernel.stores) visit(store.access.offset);
}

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

std::string print(const Loop& loop) {
  constexpr std::array roles{"parallel", "reduced", "row",    "column", "depth",    "key",
                             "tiles",    "panels",  "source", "patch",  "position", "serial"};
  std::string text = fmt::format("{} i{} < {}", roles.at(static_cast<size_t>(loop.role)),
                                 loop.variable, loop.extent.to_string());
  if (loop.chunk > 0) text += fmt::format(", chunks of {}", loop.chunk);
  if (loop.vectorized) text += ", vectorized";
  if (loop.transposed) text += ", transposed";
  if (loop.prefetched) text += ", prefetched";
  if (loop.unroll > 1) text += fmt::format(", unrolled by {}", loop.unroll);
  return text;
}

}  // namespace

const Loop& Kernel::loop(Role role) const {
  const auto found = std::ranges::find(loops, role, &Loop::role);
  expect(found != loops.end(), "a kernel has the loops of its skeleton");
  return *found;
}

Loop& Kernel::loop(Role role) { return loops[&std::as_const(*this).loop(role) - loops.data()]; }

std::vector<Loop> Kernel::loops_with(Role role) const {
  std::vector<Loop> found = loops;
  std::erase_if(found, [&](const Loop& other) { return other.role != role; });
  return found;
}

Extent Kernel::task_count() const {
  Extent count = 1;
  for (const Loop& each : loops) {
    if (each.is_distributed()) count *= ceil_div(each.extent, each.chunk);
  }
  return count;
}

Extent Kernel::multiply_adds() const {
  const auto size = [&](std::initializer_list<Role> roles) {
    Extent total = 1;
    for (const Loop& each : loops)
      total *= std::ranges::count(roles, each.role) > 0 ? each.extent : 1;
    return total;
  };
  switch (skeleton) {
    case Skeleton::Tile:
      return size({Role::Parallel, Role::Reduced, Role::Row, Role::Column, Role::Depth}) *
             packing.step_depth();
    case Skeleton::Winograd: return size({Role::Position, Role::Patch, Role::Column, Role::Depth});
    case Skeleton::Attention:
      return size({Role::Parallel, Role::Row, Role::Key}) *
             (size({Role::Depth}) + size({Role::Column}));
    default: return 0;
  }
}

std::vector<Access> Kernel::accesses() const {
  std::vector<Access> all = operands;
  for (const Instruction& step : body) {
    if (const auto* load = step.as<instruction::Load>()) all.push_back(load->access);
  }
  for (const Store& store : stores) all.push_back(store.access);
  return all;
}

std::vector<Access> Kernel::writes() const {
  std::vector<Access> all;
  for (const Store& store : stores) all.push_back(store.access);
  for (const Kernel& rider : riders) std::ranges::copy(rider.writes(), std::back_inserter(all));
  return all;
}

void Kernel::for_each_index(const std::function<void(Extent&)>& visit) {
  visit_indices(*this, visit);
}

void Kernel::for_each_index(const std::function<void(const Extent&)>& visit) const {
  visit_indices(*this, visit);
}

std::vector<std::set<int>> Kernel::dependences() const {
  std::vector<std::set<int>> all;
  for (const Instruction& step : body) {
    std::set<int> variables;
    for (const int operand : step.operands)
      variables.insert(all[operand].begin(), all[operand].end());
    const auto* load = step.as<instruction::Load>();
    const auto* index = step.as<instruction::Index>();
    const bool from_skeleton = step.as<instruction::Result>() || step.as<instruction::Score>();
    for (const Loop& each : loops) {
      if (from_skeleton || (load && load->access.offset.depends_on(each.variable)) ||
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

std::vector<int> Kernel::passes_before() const {
  std::vector<int> passes;
  for (const Instruction& step : body) {
    int most = 0;
    for (const int operand : step.operands) most = std::max(most, passes[operand]);
    passes.push_back(step.as<instruction::Reduce>() ? most + 1 : most);
  }
  return passes;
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

std::string to_string(const Kernel& kernel) {
  constexpr std::array skeletons{"loops",          "tile",     "attention",
                                 "winograd input", "winograd", "sort"};
  const auto number = [](int value) { return std::to_string(value); };
  std::string text = skeletons.at(static_cast<size_t>(kernel.skeleton));
  if (!kernel.tile.heights.empty())
    text += " of " + join(kernel.tile.heights, " or ", number) + " rows";
  if (kernel.packing != Packing()) text += ", " + to_string(kernel.packing);
  if (kernel.tile.last_vectors > 0)
    text += fmt::format(", last panel of {} vectors", kernel.tile.last_vectors);
  if (kernel.tile.panels_inside) text += ", panels inside";
  if (kernel.tile.fetches_ahead) text += ", fetched ahead";
  if (kernel.tile.decodes_panels) text += ", panels decoded once";
  if (kernel.score >= 0) text += fmt::format(", scores %{}", kernel.score);
  if (kernel.winograd >= 0) text += fmt::format(", form {}", kernel.winograd);
  if (kernel.skeleton == Skeleton::Sort) {
    text += fmt::format(", {}, order {}", kernel.descending ? "descending" : "ascending",
                        static_cast<int>(kernel.order));
  }
  if (kernel.bias >= 0) text += fmt::format(", bias %{}", kernel.bias);
  if (kernel.zeros_if_blind) text += ", zeros if blind";
  if (kernel.causal) text += ", causal";
  if (!kernel.kept.empty()) text += ", keeping %" + join(kernel.kept, " %", number);
  text += '\n';
  for (const Loop& loop : kernel.loops) text += "  " + print(loop) + '\n';
  for (const Access& access : kernel.operands) text += "  operand " + print(access) + '\n';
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
  for (const Kernel& rider : kernel.riders) {
    text += indent(fmt::format("then on each {} of b{}, {}", kernel.run,
                               kernel.stores[kernel.ridden].access.slot, to_string(rider)));
  }
  return text;
}

}  // namespace vitrify::plan

#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "base/error.h"
#include "base/extent.h"
#include "graph/operation.h"

/// What a kernel computes, on any target. How it does so is its schedule, which a target adds.
namespace vitrify {

enum class Role : uint8_t {
  Parallel,  ///< Independent results; in a product, its batch.
  Reduced,   ///< Folded by the body's reductions. In a product, the groups of its depth.
  Row,       ///< Of a product's result. Attention's queries.
  Column,    ///< Of a product's result.
  Depth,     ///< A product's K, which it sums. In attention, that of queries and keys.
  Key,       ///< Attention's keys, or those of a sort.
  Serial,    ///< Updates that may meet in one element, and so run in order.
  OfTarget,  ///< A target numbers its own roles from here.
};

struct Loop {
  int variable;
  Extent extent;
  Role role;

  Extent index() const { return Extent::variable(variable, extent); }
  auto operator<=>(const Loop&) const = default;
};

/// An element in one of the kernel's buffers.
struct Access {
  int slot;
  DType dtype;
  Extent offset;
  auto operator<=>(const Access&) const = default;
};

/// The instructions of a body, which computes one element.
namespace instruction {

/// Its operands are the `Bind`s of the variables in its offset.
struct Load {
  Access access;
  auto operator<=>(const Load&) const = default;
};

struct Constant {
  Scalar value;
  auto operator<=>(const Constant&) const = default;
};

/// An index as an int64.
struct Index {
  Extent value;
  auto operator<=>(const Index&) const = default;
};

struct Apply {
  ElementOp function;
  auto operator<=>(const Apply&) const = default;
};

/// Makes its operand the value of `variable`. Outside `[0, bound)` it is clamped, and raises.
struct Bind {
  int variable;
  Extent bound;
  auto operator<=>(const Bind&) const = default;
};

/// Folds its operand over all the reduced loops. With two more operands it is the kernel's only
/// reduction, and they are where its one reduced loop begins and ends.
struct Reduce {
  ElementOp function;
  auto operator<=>(const Reduce&) const = default;
};

/// What the kernel template has computed for this element.
struct Result {
  auto operator<=>(const Result&) const = default;
};

/// The product of a query and a key.
struct Score {
  auto operator<=>(const Score&) const = default;
};

}  // namespace instruction

struct Instruction {
  std::variant<instruction::Load, instruction::Constant, instruction::Index, instruction::Apply,
               instruction::Bind, instruction::Reduce, instruction::Result, instruction::Score>
      operation;
  DType dtype;
  std::vector<int> operands;  ///< Positions of earlier instructions.

  template <typename Op>
  const Op* as() const {
    return std::get_if<Op>(&operation);
  }
  auto operator<=>(const Instruction&) const = default;
};

struct Store {
  Access access;
  int value;
  std::vector<int> binds;  ///< The `Bind`s of the variables in its offset.
  auto operator<=>(const Store&) const = default;
};

/// An element of a product's left side is zero, and is not read, unless `0 <= index < bound`.
struct Guard {
  Extent index;
  Extent bound;
  auto operator<=>(const Guard&) const = default;
};

/// The kinds of loop nest around a body, each with what it alone needs.
namespace form {

/// Parallel loops around reduced ones: a map, a row or a window.
struct Loops {
  auto operator<=>(const Loops&) const = default;
};

/// The body adjusts each score, and is the epilogue of the result.
struct Attention {
  int score;      ///< The instruction that gives the adjusted score.
  int bias = -1;  ///< The instruction that is added to each score, if any.
  bool causal = false;
  bool zeros_if_blind = false;
  auto operator<=>(const Attention&) const = default;
};

/// The body gives each key, and is the epilogue of the positions.
struct Sort {
  int key;
  bool descending;
  op::Sort::Order order;
  auto operator<=>(const Sort&) const = default;
};

}  // namespace form

/// The body of a target's own product is its epilogue.
using Form = std::variant<form::Loops, form::Attention, form::Sort, op::Target>;

/// All of a kernel but its loops.
struct Computation {
  Form form;
  /// What the kernel template itself reads: a product's sides, or attention's Q, K and V.
  std::vector<Access> operands;
  std::vector<Guard> guards;
  std::vector<Instruction> body;
  std::vector<Store> stores;

  template <typename Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&form);
  }
  /// Every access: the operands, the loads and the stores.
  std::vector<Access> accesses() const;
  void for_each_access(const std::function<void(Access&)>& visit);
  /// Calls `visit` on each expression that may hold a loop's variable.
  void for_each_index(const std::function<void(Extent&)>& visit);
  void for_each_index(const std::function<void(const Extent&)>& visit) const;
  /// For each instruction, the variables of `loops` that its value depends on.
  std::vector<std::set<int>> dependences_on(const std::vector<Loop>& loops) const;
  /// For each instruction, how many passes over the reduced loops must precede it.
  std::vector<int> passes_before() const;
  /// The instructions at which the reduced loop begins and ends, if data says where.
  std::optional<std::pair<int, int>> reduced_range() const;
  /// The position of the first instruction of this kind, or -1.
  template <typename Op>
  int find() const {
    for (size_t i = 0; i < body.size(); ++i) {
      if (body[i].as<Op>()) return static_cast<int>(i);
    }
    return -1;
  }
  auto operator<=>(const Computation&) const = default;
};

/// A computation within loops, which are a `Loop` or add a schedule to one.
template <typename AnyLoop>
struct Nest : Computation {
  std::vector<AnyLoop> loops;  ///< Outermost first.

  /// The first loop with this role.
  const AnyLoop& loop(Role role) const {
    const auto found = std::ranges::find(loops, role, &Loop::role);
    expect(found != loops.end(), "a kernel has the loops of its template");
    return *found;
  }
  AnyLoop& loop(Role role) { return loops[&std::as_const(*this).loop(role) - loops.data()]; }
  std::vector<AnyLoop> loops_with(Role role) const {
    std::vector<AnyLoop> found = loops;
    std::erase_if(found, [&](const Loop& other) { return other.role != role; });
    return found;
  }
  /// How many times the loops with any of these roles run, one within another.
  Extent iterations(std::initializer_list<Role> roles) const {
    Extent total = 1;
    for (const Loop& each : loops) {
      if (std::ranges::count(roles, each.role) > 0) total *= each.extent;
    }
    return total;
  }
  std::vector<Loop> plain_loops() const { return {loops.begin(), loops.end()}; }
  std::vector<std::set<int>> dependences() const { return dependences_on(plain_loops()); }
  /// Whether the reduced loop's range changes along `loop`, whose trips then cannot run in step.
  bool has_range_along(const Loop& loop) const {
    const auto range = reduced_range();
    if (!range) return false;
    const std::vector<std::set<int>> all = dependences();
    return all[range->first].contains(loop.variable) || all[range->second].contains(loop.variable);
  }
  auto operator<=>(const Nest&) const = default;
};

using Kernel = Nest<Loop>;

/// The terms of `offset` that hold any of `variables`.
Extent terms_with(const Extent& offset, const std::vector<int>& variables);

/// How far `offset` moves for each step of `variable`, if that is always the same.
std::optional<Extent> stride_along(const Extent& offset, int variable);

}  // namespace vitrify

#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "base/extent.h"
#include "graph/operation.h"

namespace vitrify::plan {

/// The loop nest that a generator builds around a kernel's body.
enum class Skeleton : uint8_t {
  Loops,          ///< Parallel loops around reduced ones: a map, a row or a window.
  Tile,           ///< A matrix product; the body is its epilogue.
  Attention,      ///< The body adjusts each score, and is the epilogue of the result.
  WinogradInput,  ///< It has no body, and fills the buffer of its one store.
  Winograd,       ///< The body is its epilogue.
  Sort,           ///< The body gives each key, and is the epilogue of the positions.
};

enum class Role : uint8_t {
  Parallel,  ///< Independent results; in a product, its batch.
  Reduced,   ///< Folded by the body's reductions. In a product, the groups of its depth.
  Row,       ///< Of a product's result. Attention's queries.
  Column,    ///< Of a product's result.
  Depth,     ///< Summed by a product. In attention, by that of queries and keys.
  Key,       ///< Attention's keys, or those of a sort.
  Tiles,     ///< Counts the register tiles that the rows are dealt into.
  Panels,    ///< Counts packed panels: of columns in a product, of queries in attention.
  Source,    ///< The images, rows and columns of Winograd's padded input.
  Patch,     ///< Winograd's patches, which are the rows of its products.
  Position,  ///< Winograd's positions.
  Serial,    ///< Updates that may meet in one element, and so run in order within each task.
};

struct Loop {
  int variable;
  Extent extent;
  Role role;
  /// If not 0, the loop is cut into pieces of this length: into tasks if `is_distributed`, and
  /// otherwise into partial results.
  int64_t chunk = 0;
  /// Iterations, or vectors of them, that are in flight together.
  int unroll = 1;
  bool vectorized = false;
  /// Loads that run along this loop, across the vectors, are made in squares and transposed.
  bool transposed = false;
  /// Each iteration asks for the lines that the next will be the first to touch.
  bool prefetched = false;

  bool is_distributed() const {
    return chunk > 0 && role != Role::Reduced && role != Role::Depth && role != Role::Key;
  }
  Extent index() const { return Extent::variable(variable, extent); }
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

/// Folds its operand over all the reduced loops.
struct Reduce {
  ElementOp function;
  auto operator<=>(const Reduce&) const = default;
};

/// What the skeleton has computed for this element.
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
};

struct TileSchedule {
  /// The numbers of rows for which a register tile is generated, descending.
  std::vector<int> heights;
  /// If not 0, the last panel is not full and has tiles of its own, with this many vectors.
  int last_vectors = 0;
  /// Whether a task takes each tile across its panels, rather than each panel down its tiles.
  bool panels_inside = false;
  /// Whether a panel that serves several tiles is first decoded, once, into scratch memory.
  bool decodes_panels = false;
  /// Whether a tile that has a panel to itself prefetches it, rather than leave that to the
  /// processor.
  bool fetches_ahead = false;
};

/// All that decides one kernel's code, and nothing else: two kernels that print alike share it.
struct Kernel {
  Skeleton skeleton = Skeleton::Loops;
  std::vector<Loop> loops;  ///< Outermost first.
  /// What the skeleton itself reads: a product's left side, panels and side panels, or attention's
  /// Q, K and V.
  std::vector<Access> operands;
  std::vector<Instruction> body;
  std::vector<Store> stores;

  /// Instructions that a row keeps in scratch memory between its passes, instead of redoing them.
  std::vector<int> kept;
  Packing packing;  ///< Of a product. Its depth loops count steps.
  TileSchedule tile;
  /// In attention, the instruction that gives the adjusted score. In a sort, the key.
  int score = -1;
  int bias = -1;  ///< In attention, the instruction that is added to each score, if any.
  bool causal = false;
  bool zeros_if_blind = false;
  int winograd = -1;  ///< The number of its form.
  bool descending = false;
  op::Sort::Order order = op::Sort::Order::Stable;

  /// Kernels that each task then runs on what it has stored, in this kernel's slots. The first loop
  /// of each counts the runs of `run` elements that the store `ridden` fills.
  std::vector<Kernel> riders;
  int ridden = -1;
  int64_t run = 0;

  /// The first loop with this role.
  const Loop& loop(Role role) const;
  Loop& loop(Role role);
  std::vector<Loop> loops_with(Role role) const;
  Extent task_count() const;
  /// The type of the sums in a product's register tile.
  DType tile_dtype() const { return packing.sum_dtype(operands[0].dtype); }
  /// The multiply-adds of its register tiles, not counting those on padding.
  Extent multiply_adds() const;
  /// Every access: the operands, the loads and the stores.
  std::vector<Access> accesses() const;
  /// The stores, with those of the riders.
  std::vector<Access> writes() const;
  /// Calls `visit` on each expression that may hold a loop's variable.
  void for_each_index(const std::function<void(Extent&)>& visit);
  void for_each_index(const std::function<void(const Extent&)>& visit) const;
  /// For each instruction, the loop variables that its value depends on.
  std::vector<std::set<int>> dependences() const;
  /// For each instruction, how many passes over the reduced loops must precede it.
  std::vector<int> passes_before() const;
  /// The position of the first instruction of this kind, or -1.
  template <typename Op>
  int find() const {
    for (size_t i = 0; i < body.size(); ++i) {
      if (body[i].as<Op>()) return static_cast<int>(i);
    }
    return -1;
  }
};

/// The terms of `offset` that hold any of `variables`.
Extent terms_with(const Extent& offset, const std::vector<int>& variables);

/// How far `offset` moves for each step of `variable`, if that is always the same.
std::optional<Extent> stride_along(const Extent& offset, int variable);

std::string to_string(const Kernel& kernel);

}  // namespace vitrify::plan

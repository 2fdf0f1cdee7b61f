#pragma once

#include <map>
#include <memory>

#include "codegen/builder.h"
#include "kernel/kernel.h"

namespace vitrify::codegen {

/// Which copy of an unrolled body is meant: how far each variable is past its bound value.
using Shift = std::map<int, int64_t>;

/// The one emitter of bodies. It knows each variable's value at one place in a loop nest, and emits
/// an instruction, as a scalar or as a vector, the first time that it is asked for there. It alone
/// decides how memory is accessed and what happens in a partial vector.
///
/// Code inside a loop or a branch must use a copy, so that what it computes stays inside.
class BodyEmitter {
 public:
  /// `writes` are all the stores that may happen while it runs.
  BodyEmitter(Builder& builder, const Computation& kernel, const std::vector<Loop>& loops,
              const std::vector<Access>& writes);

  Builder& builder() const { return *builder_; }
  const Computation& kernel() const { return *kernel_; }

  /// A copy in which `variable` is `value`, which may be any vector.
  BodyEmitter with(int variable, const Value& value) const;
  /// A copy in which `variable` counts up from `first` across the lanes. If `active` is given, only
  /// so many lanes hold data.
  BodyEmitter with_lanes(int variable, const Value& first, int lanes, const Value& active) const;
  const Value& variable(int id) const { return variables_.at(id); }
  int lanes() const { return lanes_; }
  /// How many lanes hold data, if not all do.
  const Value& active() const { return active_; }
  /// `value` in the lanes that hold data, and `otherwise` in the rest.
  Value where_active(const Value& value, const Value& otherwise) const;

  /// An index, in the first lane where it counts across lanes.
  Value index(const Extent& expression, const Shift& shift = {});
  Pointer advance(const Pointer& base, const Extent& offset, const Shift& shift = {});
  Pointer buffer(const Access& access) const;
  Value load(const Access& access, const Shift& shift = {});

  /// Makes the loads that run along `variable` for its next `lanes()` values, by transposing.
  void load_squares(int variable);

  Value value(int instruction, const Shift& shift = {});
  /// `sum` plus an instruction's value. A product is added as it is multiplied.
  Value add_to(const Value& sum, int instruction, const Shift& shift);
  bool has_value(int instruction, const Shift& shift) const;
  /// Supplies what the kernel template computes: a reduction, a product or a kept value.
  void provide(int instruction, const Value& value, const Shift& shift = {});
  void store(const Store& store, const Shift& shift = {});
  /// Where a load or a store of one element goes, given the `Bind`s of the variables in its offset.
  Pointer address(const Access& access, const std::vector<int>& binds, const Shift& shift = {});

  /// Where a loop begins and ends, which for a reduced one may come from data.
  std::pair<Value, Value> span_of(const Loop& loop);
  bool depends_on(int instruction, int variable) const;

 private:
  struct Facts;
  /// How an access moves across the lanes.
  struct Walk {
    Pointer base;
    std::optional<Extent> stride;  ///< If it is regular.
    Value offsets;                 ///< If it is not.
  };

  void bind(int variable, const Value& value);
  Extent shifted(const Extent& expression, const Shift& shift) const;
  Shift relevant(int instruction, const Shift& shift) const;
  Value evaluate(const Extent& expression, bool across_lanes);
  Value evaluate(const Atom& atom, bool across_lanes);
  Walk walk(const Access& access, const Extent& offset);
  Value emit(const Instruction& instruction, const Shift& shift);
  /// Variables from data differ from one copy of the body to the next, so they are bound apart.
  BodyEmitter with_binds(const std::vector<int>& binds, const Shift& shift);
  Value checked_index(const Value& position, const Extent& bound);

  Builder* builder_;
  const Computation* kernel_;
  std::shared_ptr<const Facts> facts_;
  std::map<int, Value> variables_;
  int lane_variable_ = -1;
  int lanes_ = 1;
  Value active_;
  std::map<Extent, Value> indices_;
  std::map<Access, Value> loads_;
  std::map<std::pair<int, Shift>, Value> values_;
};

/// An emitter that knows which target's builder and kernel it has.
template <typename TargetBuilder, typename Scheduled>
class BodyEmitterFor : public BodyEmitter {
 public:
  BodyEmitterFor(TargetBuilder& builder, const Scheduled& kernel, const std::vector<Access>& writes)
      : BodyEmitter(builder, kernel, kernel.plain_loops(), writes) {}

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): these only narrow the types
  TargetBuilder& builder() const { return static_cast<TargetBuilder&>(BodyEmitter::builder()); }
  const Scheduled& kernel() const { return static_cast<const Scheduled&>(BodyEmitter::kernel()); }

  BodyEmitterFor with(int variable, const Value& value) const {
    return BodyEmitterFor(BodyEmitter::with(variable, value));
  }
  BodyEmitterFor with_lanes(int variable, const Value& first, int lanes,
                            const Value& active) const {
    return BodyEmitterFor(BodyEmitter::with_lanes(variable, first, lanes, active));
  }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

 private:
  explicit BodyEmitterFor(BodyEmitter&& plain) : BodyEmitter(std::move(plain)) {}
};

}  // namespace vitrify::codegen

#pragma once

#include <map>
#include <memory>

#include "jit/builder.h"
#include "plan/kernel.h"

namespace vitrify::kernels {

/// Which copy of an unrolled body is meant: how far each variable is past its bound value.
using Shift = std::map<int, int64_t>;

/// The one emitter of bodies. It knows each variable's value at one place in a loop nest, and emits
/// an instruction, as a scalar or as a vector, the first time that it is asked for there. It alone
/// decides how memory is accessed and what happens in a partial vector.
///
/// Code inside a loop or a branch must use a copy, so that what it computes stays inside.
class Scope {
 public:
  Scope(jit::Builder& builder, const plan::Kernel& kernel);

  jit::Builder& builder() const { return *builder_; }
  const plan::Kernel& kernel() const { return *kernel_; }

  /// A new scope, for one of the kernel's riders.
  Scope for_rider(const plan::Kernel& rider) const;
  /// A copy in which `variable` is `value`, which may be any vector.
  Scope with(int variable, const jit::Value& value) const;
  /// A copy in which `variable` counts up from `first` across the lanes. If `active` is given, only
  /// so many lanes hold data.
  Scope with_lanes(int variable, const jit::Value& first, int lanes,
                   const jit::Value& active) const;
  const jit::Value& variable(int id) const { return variables_.at(id); }
  int lanes() const { return lanes_; }
  /// How many lanes hold data, if not all do.
  const jit::Value& active() const { return active_; }
  /// `value` in the lanes that hold data, and `otherwise` in the rest.
  jit::Value where_active(const jit::Value& value, const jit::Value& otherwise) const;

  /// An index, in the first lane where it counts across lanes.
  jit::Value index(const Extent& expression, const Shift& shift = {});
  jit::Pointer advance(const jit::Pointer& base, const Extent& offset, const Shift& shift = {});
  jit::Pointer buffer(const plan::Access& access) const;
  jit::Value load(const plan::Access& access, const Shift& shift = {});

  /// Makes the loads that run along `variable` for its next `lanes()` values, by transposing.
  void load_squares(int variable);

  jit::Value value(int instruction, const Shift& shift = {});
  /// `sum` plus an instruction's value. A product that nothing keeps is added as it is multiplied.
  jit::Value add_to(const jit::Value& sum, int instruction, const Shift& shift);
  bool has_value(int instruction, const Shift& shift) const;
  /// Supplies what the skeleton computes: a reduction, a product or a kept value.
  void provide(int instruction, const jit::Value& value, const Shift& shift = {});
  void store(const plan::Store& store, const Shift& shift = {});
  bool depends_on(int instruction, int variable) const;

 private:
  struct Facts;
  /// How an access moves across the lanes.
  struct Walk {
    jit::Pointer base;
    std::optional<Extent> stride;  ///< If it is regular.
    jit::Value offsets;            ///< If it is not.
  };

  Scope(jit::Builder& builder, const plan::Kernel& kernel, const plan::Kernel& host);
  void bind(int variable, const jit::Value& value);
  Extent shifted(const Extent& expression, const Shift& shift) const;
  Shift relevant(int instruction, const Shift& shift) const;
  jit::Value evaluate(const Extent& expression, bool across_lanes);
  jit::Value evaluate(const Atom& atom, bool across_lanes);
  Walk walk(const plan::Access& access, const Extent& offset);
  jit::Value emit(const plan::Instruction& instruction, const Shift& shift);
  /// Variables from data differ from one copy of the body to the next, so they are bound apart.
  Scope with_binds(const std::vector<int>& binds, const Shift& shift);
  jit::Value checked_index(const jit::Value& position, const Extent& bound);

  jit::Builder* builder_;
  const plan::Kernel* kernel_;
  std::shared_ptr<const Facts> facts_;
  std::map<int, jit::Value> variables_;
  int lane_variable_ = -1;
  int lanes_ = 1;
  jit::Value active_;
  std::map<Extent, jit::Value> indices_;
  std::map<plan::Access, jit::Value> loads_;
  std::map<std::pair<int, Shift>, jit::Value> values_;
};

}  // namespace vitrify::kernels

#include "codegen/body_emitter.h"

#include <algorithm>

#include "base/error.h"
#include "codegen/arithmetic.h"
#include "codegen/elementwise.h"
#include "codegen/math.h"

namespace vitrify::codegen {

/// What is worked out once for the whole kernel.
struct BodyEmitter::Facts {
  std::vector<std::set<int>> dependences;
  std::set<int> written_slots;
  /// Each division, minimum and maximum in the indices, with the variables that it needs.
  std::map<Extent, std::vector<int>> compound_atoms;
};

namespace {

Extent as_extent(const Atom& atom) { return Extent::of(std::make_shared<Atom>(atom)); }

/// Whether `step` divides by 1 + exp(x), as a sigmoid does.
bool is_logistic(const Computation& kernel, const Instruction& step) {
  const auto applies = [](const Instruction& each, ElementOp function) {
    return each.as<instruction::Apply>() && each.as<instruction::Apply>()->function == function;
  };
  if (!applies(step, ElementOp::Div)) return false;
  const Instruction& sum = kernel.body[step.operands[1]];
  if (!applies(sum, ElementOp::Add)) return false;
  const auto* one = kernel.body[sum.operands[0]].as<instruction::Constant>();
  return applies(kernel.body[sum.operands[1]], ElementOp::Exp) && one && one->value.as_real() == 1;
}

}  // namespace

BodyEmitter::BodyEmitter(Builder& builder, const Computation& kernel,
                         const std::vector<Loop>& loops, const std::vector<Access>& writes)
    : builder_(&builder), kernel_(&kernel) {
  auto facts = std::make_shared<Facts>();
  facts->dependences = kernel.dependences_on(loops);
  for (const Access& write : writes) facts->written_slots.insert(write.slot);
  const auto collect = [&](const Extent& expression) {
    expression.for_each_atom([&](const Atom& atom) {
      if (atom.kind == Atom::Kind::Symbol || atom.kind == Atom::Kind::Variable) return;
      const Extent whole = as_extent(atom);
      facts->compound_atoms.emplace(whole, whole.variables());
    });
  };
  kernel.for_each_index(collect);
  for (const Loop& loop : loops) collect(loop.extent);
  facts_ = facts;
  for (const auto& [atom, variables] : facts_->compound_atoms) {
    if (variables.empty()) index(atom);
  }
}

void BodyEmitter::bind(int variable, const Value& value) {
  variables_[variable] = value;
  // Divide as far out as possible: LLVM will not move a division by an unknown out of a loop.
  const auto is_known = [&](int id) { return variables_.contains(id) && id != lane_variable_; };
  for (const auto& [atom, variables] : facts_->compound_atoms) {
    if (std::ranges::count(variables, variable) > 0 && std::ranges::all_of(variables, is_known)) {
      index(atom);
    }
  }
}

BodyEmitter BodyEmitter::with(int variable, const Value& value) const {
  BodyEmitter inner = *this;
  inner.lanes_ = std::max(lanes_, value.lanes);
  inner.bind(variable, value);
  return inner;
}

BodyEmitter BodyEmitter::with_lanes(int variable, const Value& first, int lanes,
                                    const Value& active) const {
  BodyEmitter inner = *this;
  inner.lane_variable_ = variable;
  inner.lanes_ = lanes;
  inner.active_ = active;
  inner.bind(variable, first);
  return inner;
}

Value BodyEmitter::where_active(const Value& value, const Value& otherwise) const {
  if (!active_) return value;
  const Value lane = convert(builder_->iota(lanes_), DType::I32);
  return select(lane < convert(active_, DType::I32), value, otherwise);
}

Extent BodyEmitter::shifted(const Extent& expression, const Shift& shift) const {
  if (shift.empty()) return expression;
  return expression.substitute([&](const Atom& atom) -> std::optional<Extent> {
    const auto entry = atom.kind == Atom::Kind::Variable ? shift.find(atom.id) : shift.end();
    if (entry == shift.end() || entry->second == 0) return std::nullopt;
    return Extent::variable(atom.id, atom.left) + entry->second;
  });
}

Value BodyEmitter::evaluate(const Atom& atom, bool across_lanes) {
  if (atom.kind == Atom::Kind::Symbol) return builder_->size(atom.id);
  if (atom.kind == Atom::Kind::Variable) {
    const Value& first = variables_.at(atom.id);
    return across_lanes && atom.id == lane_variable_ ? first + builder_->iota(lanes_) : first;
  }
  const Value left = evaluate(atom.left, across_lanes);
  const Value right = evaluate(atom.right, across_lanes);
  if (atom.kind == Atom::Kind::Max) return codegen::max(left, right);
  if (atom.kind == Atom::Kind::Min) return codegen::min(left, right);
  // A divisor can be zero only if the loops that would use the quotient are empty.
  const Value divisor = atom.right.range().low > 0 ? right : select(equal(right, 0), 1, right);
  const bool is_natural = atom.left.range().low >= 0 && atom.right.range().low >= 0;
  return is_natural ? unsigned_div(left, divisor) : codegen::floor_div(left, divisor);
}

Value BodyEmitter::evaluate(const Extent& expression, bool across_lanes) {
  across_lanes = across_lanes && expression.depends_on(lane_variable_);
  if (const auto known = indices_.find(expression); known != indices_.end() && !across_lanes) {
    return known->second;
  }
  Value total = builder_->index(0);
  if (const Atom* atom = expression.as_atom()) {
    total = evaluate(*atom, across_lanes);
  } else {
    for (const Term& term : expression.terms()) {
      Value part = builder_->index(term.coefficient);
      for (const AtomPointer& factor : term.factors) {
        part = part * evaluate(Extent::of(factor), across_lanes);
      }
      total = total + part;
    }
    total = total + expression.constant_term();
  }
  if (!across_lanes) indices_.emplace(expression, total);
  return total;
}

Value BodyEmitter::index(const Extent& expression, const Shift& shift) {
  return evaluate(shifted(expression, shift), false);
}

Pointer BodyEmitter::advance(const Pointer& base, const Extent& offset, const Shift& shift) {
  // The constant is added last, where it becomes the instruction's displacement.
  const Extent whole = shifted(offset, shift);
  return base + index(whole - whole.constant_term()) + whole.constant_term();
}

Pointer BodyEmitter::buffer(const Access& access) const {
  return builder_->buffer(access.slot, access.dtype, !facts_->written_slots.contains(access.slot));
}

BodyEmitter::Walk BodyEmitter::walk(const Access& access, const Extent& offset) {
  std::vector<int> varying = offset.variables();
  std::erase_if(varying,
                [&](int id) { return id != lane_variable_ && variables_.at(id).lanes == 1; });
  if (varying.empty()) return {advance(buffer(access), offset), 0, {}};
  if (varying == std::vector{lane_variable_}) {
    if (const std::optional<Extent> stride = stride_along(offset, lane_variable_)) {
      return {advance(buffer(access), offset), stride, {}};
    }
  }
  const Extent moving = terms_with(offset, varying);
  return {advance(buffer(access), offset - moving), std::nullopt, evaluate(moving, true)};
}

Value BodyEmitter::load(const Access& access, const Shift& shift) {
  const Access exact{access.slot, access.dtype, shifted(access.offset, shift)};
  Value& result = loads_[exact];
  if (result) return result;
  const Walk path = walk(access, exact.offset);
  if (!path.stride) return result = builder_->gather(path.base, path.offsets, active_);
  if (*path.stride == 0) return result = builder_->load(path.base);
  if (*path.stride == 1) return result = builder_->load(path.base, lanes_, active_);
  return result = builder_->load_strided(path.base, index(*path.stride), lanes_, active_);
}

void BodyEmitter::load_squares(int variable) {
  for (const Instruction& step : kernel_->body) {
    const auto* read = step.as<instruction::Load>();
    if (read == nullptr || !step.operands.empty()) continue;
    const Access& access = read->access;
    const std::optional<Extent> across = stride_along(access.offset, lane_variable_);
    if (stride_along(access.offset, variable) != 1 || !across || *across == 0 || *across == 1)
      continue;
    Values rows;
    for (int lane = 0; lane < lanes_; ++lane) {
      rows.push_back(
          builder_->load(advance(buffer(access), access.offset + *across * lane), lanes_));
    }
    for (int copy = 0; const Value& column : transpose(rows)) {
      loads_[{access.slot, access.dtype, access.offset + copy++}] = column;
    }
  }
}

void BodyEmitter::store(const Store& store, const Shift& shift) {
  const Value result = value(store.value, shift);
  const Extent offset = shifted(store.access.offset, shift);
  const Walk path = store.binds.empty() ? walk(store.access, offset)
                                        : with_binds(store.binds, shift).walk(store.access, offset);
  if (!path.stride) {
    builder_->scatter(path.base, path.offsets, splat(result, lanes_), active_);
  } else if (*path.stride == 0) {
    builder_->store(path.base, result.lanes > 1 ? extract(result, 0) : result);
  } else if (*path.stride == 1) {
    builder_->store(path.base, splat(result, lanes_), active_);
  } else {
    builder_->store_strided(path.base, index(*path.stride), splat(result, lanes_), active_);
  }
}

Pointer BodyEmitter::address(const Access& access, const std::vector<int>& binds,
                             const Shift& shift) {
  if (binds.empty()) return advance(buffer(access), access.offset, shift);
  return with_binds(binds, shift).advance(buffer(access), access.offset, shift);
}

std::pair<Value, Value> BodyEmitter::span_of(const Loop& loop) {
  const auto range = kernel_->reduced_range();
  if (!range || loop.role != Role::Reduced) return {builder_->index(0), index(loop.extent)};
  const DType dtype = builder_->machine().index_dtype;
  return {convert(value(range->first), dtype), convert(value(range->second), dtype)};
}

bool BodyEmitter::depends_on(int instruction, int variable) const {
  return facts_->dependences[instruction].contains(variable);
}

Shift BodyEmitter::relevant(int instruction, const Shift& shift) const {
  Shift result = shift;
  std::erase_if(result, [&](const auto& entry) {
    return entry.second == 0 || !depends_on(instruction, entry.first);
  });
  return result;
}

Value BodyEmitter::add_to(const Value& sum, int instruction, const Shift& shift) {
  const Instruction& term = kernel_->body[instruction];
  const auto* apply = term.as<vitrify::instruction::Apply>();
  if (apply && apply->function == ElementOp::Mul) {
    const Value left = value(term.operands[0], shift);
    return mul_add(left, value(term.operands[1], shift), sum);
  }
  return sum + value(instruction, shift);
}

bool BodyEmitter::has_value(int instruction, const Shift& shift) const {
  return values_.contains({instruction, relevant(instruction, shift)});
}

void BodyEmitter::provide(int instruction, const Value& value, const Shift& shift) {
  values_[{instruction, relevant(instruction, shift)}] = value;
}

Value BodyEmitter::value(int instruction, const Shift& shift) {
  const Shift own = relevant(instruction, shift);
  Value& result = values_[{instruction, own}];
  if (!result) result = emit(kernel_->body[instruction], own);
  return result;
}

Value BodyEmitter::checked_index(const Value& position, const Extent& bound) {
  const Value last = convert(index(bound - 1), DType::I64);
  const Value outside = (position < 0) | (position > last);
  const Value none = builder_->constant(Scalar::integer(DType::Bool, 0));
  builder_->raise_if(position.lanes > 1 ? where_active(outside, none) : outside, Fault::IndexRange);
  return select(outside, 0, position);
}

Value BodyEmitter::emit(const Instruction& step, const Shift& shift) {
  if (const auto* constant = step.as<instruction::Constant>()) {
    return builder_->constant(constant->value);
  }
  expect(!step.as<instruction::Reduce>() && !step.as<instruction::Result>() &&
             !step.as<instruction::Score>(),
         "a kernel template provides its results before they are read");
  Values operands;
  for (const int operand : step.operands) operands.push_back(value(operand, shift));
  if (is_logistic(*kernel_, step)) return inexact_quotient(operands[0], operands[1]);
  if (const auto* apply = step.as<instruction::Apply>()) {
    const bool is_vector =
        std::ranges::any_of(operands, [](const Value& v) { return v.lanes > 1; });
    return emit_elementwise(apply->function, step.dtype, operands, is_vector ? active_ : Value());
  }
  if (const auto* bind = step.as<instruction::Bind>())
    return checked_index(operands[0], bind->bound);

  const auto read = [&](BodyEmitter& emitter) {
    if (const auto* load = step.as<instruction::Load>()) return emitter.load(load->access, shift);
    const Extent expression = shifted(step.as<instruction::Index>()->value, shift);
    return convert(emitter.evaluate(expression, true), DType::I64);
  };
  if (operands.empty()) return read(*this);
  BodyEmitter indexed = with_binds(step.operands, shift);
  return read(indexed);
}

BodyEmitter BodyEmitter::with_binds(const std::vector<int>& binds, const Shift& shift) {
  for (const int position : binds) value(position, shift);
  BodyEmitter indexed = *this;
  for (const int position : binds) {
    indexed.bind(kernel_->body[position].as<instruction::Bind>()->variable,
                 convert(value(position, shift), builder_->machine().index_dtype));
  }
  return indexed;
}

}  // namespace vitrify::codegen

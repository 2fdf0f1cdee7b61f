#include "codegen/builder.h"

#include <llvm/IR/MDBuilder.h>
#include <llvm/IR/Verifier.h>

#include <algorithm>

#include "base/buffer.h"
#include "base/error.h"
#include "codegen/arithmetic.h"
#include "codegen/backend.h"
#include "codegen/headroom.h"
#include "codegen/state.h"

namespace vitrify::codegen {
namespace {

std::unique_ptr<Module::State> start_module() {
  require_headroom();
  initialize_llvm();
  return std::make_unique<Module::State>();
}

Value iota_of(Builder& builder, DType dtype, int lanes) {
  llvm::SmallVector<llvm::Constant*, 16> elements;
  for (int lane = 0; lane < lanes; ++lane) {
    elements.push_back(llvm::ConstantInt::get(builder.state().type(dtype), lane));
  }
  return {&builder, lanes == 1 ? elements[0] : llvm::ConstantVector::get(elements), dtype, lanes};
}

bool is_scalar(const Value& value, DType dtype) {
  return value && value.dtype == dtype && value.lanes == 1;
}

/// Starts a phi for each value, which is what it takes on arrival from `from`.
Values start_phis(const Values& values, llvm::BasicBlock* from) {
  Values phis;
  for (const Value& value : values) {
    llvm::PHINode* phi = ir_of(value).CreatePHI(value.raw->getType(), 2);
    phi->addIncoming(value.raw, from);
    phis.push_back(like(value, phi));
  }
  return phis;
}

void complete_phis(const Values& phis, const Values& values, llvm::BasicBlock* from) {
  for (size_t i = 0; i < phis.size(); ++i) {
    llvm::cast<llvm::PHINode>(phis[i].raw)->addIncoming(values[i].raw, from);
  }
}

/// Repeats each scalar of `values` whose counterpart in `others` is a vector.
Values widened_to(Values values, const Values& others) {
  expect(values.size() == others.size(), "paths that join bring equally many values");
  for (size_t i = 0; i < values.size(); ++i) {
    expect(values[i] && others[i] && values[i].dtype == others[i].dtype,
           "paths that join bring values of the same dtypes");
    if (others[i].lanes > 1) values[i] = splat(values[i], others[i].lanes);
  }
  return values;
}

}  // namespace

std::optional<int64_t> Value::constant() const {
  if (lanes != 1 || is_float(dtype)) return std::nullopt;
  const std::optional<Scalar> known = uniform_constant();
  return known ? std::optional(known->as_integer()) : std::nullopt;
}

std::optional<Scalar> Value::uniform_constant() const {
  const auto* known = llvm::dyn_cast_or_null<llvm::Constant>(raw);
  if (known != nullptr && lanes > 1) known = known->getSplatValue();
  if (known == nullptr || is_half(dtype)) return std::nullopt;
  if (const auto* integer = llvm::dyn_cast<llvm::ConstantInt>(known)) {
    return Scalar::integer(dtype, integer->getSExtValue());
  }
  if (const auto* real = llvm::dyn_cast<llvm::ConstantFP>(known)) {
    return Scalar::real(dtype, real->getValueAPF().convertToDouble());
  }
  return std::nullopt;
}

Builder::State::State(const Machine& machine, const Declare& declare)
    : product(start_module()), ir(product->context), entry(product->context) {
  product->machine = machine;
  product->context.setDiscardValueNames(true);
  function = declare(product->module);
  entry.SetInsertPoint(new_block());
  ir.SetInsertPoint(new_block());
  entry.SetInsertPoint(entry.CreateBr(ir.GetInsertBlock()));
}

llvm::Type* Builder::State::type(DType dtype, int lanes) {
  expect(lanes >= 1, "a value has a lane");
  llvm::Type* element = dtype == DType::F32    ? ir.getFloatTy()
                        : dtype == DType::F64  ? ir.getDoubleTy()
                        : dtype == DType::Bool ? ir.getInt1Ty()
                                               : ir.getIntNTy(8 * size_in_bytes(dtype));
  return lanes == 1 ? element : llvm::FixedVectorType::get(element, lanes);
}

Builder::Builder(const Machine& machine, const Declare& declare)
    : state_(std::make_unique<State>(machine, declare)) {}

Builder::~Builder() = default;

const Machine& Builder::machine() const { return state_->product->machine; }

Module Builder::finish() {
  expect(state_ != nullptr, "a builder is finished once");
  const std::unique_ptr<State> spent = std::move(state_);
  spent->ir.CreateRetVoid();
  std::string faults;
  llvm::raw_string_ostream stream(faults);
  if (llvm::verifyModule(spent->product->module, &stream)) {
    fail(ErrorKind::Internal, "internal error: a generated kernel is malformed: {}", faults);
  }
  return Module(std::move(spent->product));
}

Pointer Builder::local(DType dtype, int64_t count) {
  expect(count >= 0, "a local's size is not negative");
  llvm::AllocaInst* array =
      state_->entry.CreateAlloca(llvm::ArrayType::get(state_->stored_type(dtype), count));
  array->setAlignment(llvm::Align(cache_line_bytes));
  return {this, array, dtype};
}

void Builder::raise_if(const Value& condition, Fault fault) {
  when(any(condition), [&] { raise(fault); }, Odds::Rare);
}

Value Builder::constant(Scalar value, int lanes) {
  const DType dtype = value.dtype();
  if (is_half(dtype)) {
    return splat(convert(constant(Scalar::real(DType::F64, value.as_real())), dtype), lanes);
  }
  llvm::Type* type = state_->type(dtype, lanes);
  llvm::Constant* raw =
      is_float(dtype) ? llvm::ConstantFP::get(type, value.as_real())
                      : llvm::ConstantInt::get(type, value.as_integer(), is_signed_integer(dtype));
  return {this, raw, dtype, lanes};
}

Value Builder::index(int64_t value) {
  return constant(Scalar::integer(machine().index_dtype, value));
}

Value Builder::iota(int lanes) { return iota_of(*this, DType::I64, lanes); }

Value Builder::leading_lanes(const Value& count, int lanes) {
  expect(is_scalar(count, DType::I64), "a count of lanes is an int64 scalar");
  return iota_of(*this, DType::I32, lanes) < convert(count, DType::I32);
}

Values Builder::loop(const Value& begin, const Value& end, int64_t step, const Values& carried,
                     const std::function<Values(const Value&, const Values&)>& body) {
  expect(is_integer(begin.dtype) && begin.lanes == 1 && is_scalar(end, begin.dtype) && step > 0,
         "a loop runs upwards between integer scalars of one dtype");
  if (begin.constant() && end.constant()) {
    if (*begin.constant() >= *end.constant()) return carried;
    if (*end.constant() - *begin.constant() <= step) {
      return widened_to(body(begin, carried), carried);
    }
  }
  // The test is at the bottom, behind a guard: a body that is sure to run lets LLVM hoist loads.
  llvm::IRBuilder<>& ir = state_->ir;
  const auto repeat = [&] {
    llvm::BasicBlock* before = ir.GetInsertBlock();
    llvm::BasicBlock* header = state_->new_block();
    ir.CreateBr(header);
    ir.SetInsertPoint(header);
    const Value counter = start_phis({begin}, before)[0];
    const Values current = start_phis(carried, before);

    Values next = widened_to(body(counter, current), current);
    expect(std::ranges::equal(next, current, {}, &Value::lanes, &Value::lanes),
           "a value that enters a loop as a scalar stays one");
    const Value stride = constant(Scalar::integer(counter.dtype, step));
    const Value stepped = like(counter, ir.CreateNSWAdd(counter.raw, stride.raw));
    complete_phis({counter}, {stepped}, ir.GetInsertBlock());
    complete_phis(current, next, ir.GetInsertBlock());
    llvm::BasicBlock* after = state_->new_block();
    ir.CreateCondBr((stepped < end).raw, header, after);
    ir.SetInsertPoint(after);
    return next;
  };
  return branch(begin < end, repeat, [&] { return carried; });
}

void Builder::loop(const Value& begin, const Value& end, int64_t step,
                   const std::function<void(const Value&)>& body) {
  loop(begin, end, step, {}, [&](const Value& counter, const Values&) {
    body(counter);
    return Values{};
  });
}

Values Builder::branch(const Value& condition, const std::function<Values()>& then,
                       const std::function<Values()>& otherwise, Odds odds) {
  expect(is_scalar(condition, DType::Bool), "a branch's condition is a bool scalar");
  if (const std::optional<int64_t> known = condition.constant()) {
    return *known != 0 ? then() : otherwise();
  }
  llvm::IRBuilder<>& ir = state_->ir;
  llvm::BasicBlock* fork = ir.GetInsertBlock();
  struct Side {
    llvm::BasicBlock* first;
    Values results;
    llvm::BasicBlock* last;
  };
  const auto emit = [&](const std::function<Values()>& body) {
    Side side{state_->new_block()};
    ir.SetInsertPoint(side.first);
    side.results = body();
    side.last = ir.GetInsertBlock();
    return side;
  };
  Side taken = emit(then);
  Side untaken = emit(otherwise);

  // The weights that clang gives to `__builtin_expect`.
  llvm::MDNode* weights =
      odds == Odds::Rare ? llvm::MDBuilder(ir.getContext()).createBranchWeights(1, 2000) : nullptr;
  ir.SetInsertPoint(fork);
  ir.CreateCondBr(condition.raw, taken.first, untaken.first, weights);

  llvm::BasicBlock* join = state_->new_block();
  const auto close = [&](Side& side, const Side& other) {
    ir.SetInsertPoint(side.last);
    side.results = widened_to(side.results, other.results);
    ir.CreateBr(join);
  };
  close(taken, untaken);
  close(untaken, taken);
  ir.SetInsertPoint(join);
  Values results = start_phis(taken.results, taken.last);
  complete_phis(results, untaken.results, untaken.last);
  return results;
}

void Builder::when(const Value& condition, const std::function<void()>& then, Odds odds) {
  const auto taken = [&] {
    then();
    return Values{};
  };
  branch(condition, taken, [] { return Values{}; }, odds);
}

}  // namespace vitrify::codegen

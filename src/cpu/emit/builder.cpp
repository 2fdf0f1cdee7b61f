#include "cpu/emit/builder.h"

#include <llvm/IR/InlineAsm.h>

#include <algorithm>

#include "base/error.h"
#include "codegen/arithmetic.h"
#include "codegen/backend.h"
#include "codegen/state.h"
#include "cpu/device/symbols.h"

namespace vitrify::cpu {

using codegen::Pointer;
using codegen::Value;
using codegen::Values;

namespace {

/// The positions of the parameters of `KernelFunction`.
enum Parameter : unsigned { Buffers, Sizes, Task, Scratch, Faults, Streak };

llvm::Function* declare_kernel(llvm::Module& module, const Isa& isa) {
  llvm::LLVMContext& context = module.getContext();
  llvm::Type* pointer = llvm::PointerType::getUnqual(context);
  llvm::Type* integer = llvm::Type::getInt64Ty(context);
  auto* type =
      llvm::FunctionType::get(llvm::Type::getVoidTy(context),
                              {pointer, pointer, integer, pointer, pointer, integer}, false);
  auto* function =
      llvm::Function::Create(type, llvm::Function::ExternalLinkage, codegen::kernel_symbol, module);
  function->setDoesNotThrow();
  // Without these two, LLVM splits 512-bit vectors in half.
  const std::string vector_bits = std::to_string(8 * isa.vector_bytes);
  function->addFnAttr("min-legal-vector-width", vector_bits);
  function->addFnAttr("prefer-vector-width", vector_bits);
  // Large locals must not step over the stack's guard page.
  function->addFnAttr("probe-stack", "inline-asm");
  return function;
}

codegen::Machine machine_of(const Isa& isa) {
  using Moves = codegen::Machine::MaskedMoves;
  const bool is_x86 = isa.architecture == Architecture::X86;
  return {.name = isa.name,
          .triple = is_x86 ? "x86_64-unknown-linux-gnu" : "aarch64-unknown-linux-gnu",
          .llvm_cpu = isa.llvm_cpu,
          .llvm_features = isa.llvm_features,
          .has_fma = isa.has_fma,
          .saturates = !is_x86,
          .masked_moves = !is_x86 || isa.vector_bytes < 32 ? Moves::None
                          : isa.vector_bytes < 64          ? Moves::LoadsOfWords
                                                           : Moves::All,
          .is_host = host_supports(isa)};
}

Value call_on_scalars(const std::string& symbol, const Values& arguments) {
  Builder::State& state = arguments[0].builder->state();
  llvm::Type* type = state.type(arguments[0].dtype);
  const llvm::SmallVector<llvm::Type*, 2> parameters(arguments.size(), type);
  llvm::SmallVector<llvm::Value*, 2> raw;
  for (const Value& argument : arguments) raw.push_back(argument.raw);
  llvm::CallInst* call =
      state.ir.CreateCall(state.product->module.getOrInsertFunction(
                              symbol, llvm::FunctionType::get(type, parameters, false)),
                          raw);
  call->setDoesNotThrow();
  call->setDoesNotAccessMemory();  // Nothing reads `errno`.
  call->addFnAttr(llvm::Attribute::WillReturn);
  call->addFnAttr(llvm::Attribute::NoBuiltin);  // LLVM must not call another function instead.
  return like(arguments[0], call);
}

void request_line(llvm::IRBuilder<>& ir, const Pointer& address, bool to_write, int level) {
  llvm::Value* locality = ir.getInt32(4 - level);
  llvm::Value* data_cache = ir.getInt32(1);
  ir.CreateIntrinsic(llvm::Intrinsic::prefetch, {ir.getPtrTy()},
                     {address.raw, ir.getInt32(to_write ? 1 : 0), locality, data_cache});
}

}  // namespace

Builder::Builder(const Target& target)
    : codegen::Builder(machine_of(target.isa),
                       [&](llvm::Module& module) { return declare_kernel(module, target.isa); }),
      target_(target) {}

llvm::Value* Builder::read_on_entry(unsigned position, int index, llvm::Type* element) {
  expect(index >= 0, "an argument's slot is not negative");
  llvm::Value*& value = entry_reads_[{position, index}];
  if (value == nullptr) {
    llvm::Value* address =
        state().entry.CreateConstGEP1_64(element, state().function->getArg(position), index);
    llvm::LoadInst* load = state().entry.CreateAlignedLoad(element, address, llvm::Align(8));
    codegen::mark_invariant(load);
    value = load;
  }
  return value;
}

Pointer Builder::buffer(int slot, DType dtype, bool read_only) {
  if (is_in_scratch(slot)) return {this, in_scratch_.at(slot), dtype};
  return {this, read_on_entry(Buffers, slot, state().ir.getPtrTy()), dtype, read_only};
}

Value Builder::size(int symbol) {
  return {this, read_on_entry(Sizes, symbol, state().ir.getInt64Ty())};
}

Value Builder::task() { return {this, state().function->getArg(Task)}; }

Value Builder::streak() { return {this, state().function->getArg(Streak)}; }

Pointer Builder::scratch(DType dtype, int64_t byte_offset) {
  llvm::IRBuilder<>& entry = state().entry;
  llvm::Value* base = state().function->getArg(Scratch);
  return {this, entry.CreateConstGEP1_64(entry.getInt8Ty(), base, skipped_bytes_ + byte_offset),
          dtype};
}

void Builder::raise(Fault fault) {
  state().ir.CreateAtomicRMW(llvm::AtomicRMWInst::Or, state().function->getArg(Faults),
                             state().ir.getInt32(static_cast<uint32_t>(fault)), llvm::Align(4),
                             llvm::AtomicOrdering::Monotonic);
}

void Builder::keep_order() {
  llvm::FunctionType* type = llvm::FunctionType::get(state().ir.getVoidTy(), false);
  llvm::CallInst* nothing =
      state().ir.CreateCall(llvm::InlineAsm::get(type, "", "", /*hasSideEffects=*/true));
  nothing->setDoesNotThrow();
}

void Builder::call(std::string_view routine, const Pointer& memory, const Values& numbers) {
  expect(find_symbol(routine) != nullptr, "kernels call only what the library has");
  llvm::SmallVector<llvm::Value*> arguments{memory.raw};
  for (const Value& number : numbers) arguments.push_back(number.raw);
  llvm::SmallVector<llvm::Type*> types;
  for (llvm::Value* argument : arguments) types.push_back(argument->getType());
  llvm::FunctionType* type = llvm::FunctionType::get(state().ir.getVoidTy(), types, false);
  state()
      .ir.CreateCall(state().product->module.getOrInsertFunction(routine, type), arguments)
      ->setDoesNotThrow();
}

void Builder::prefetch(const Pointer& address, int level) {
  expect(level == 1 || level == 2, "a prefetch is for the cache of level 1 or 2");
  request_line(state().ir, address, /*to_write=*/false, level);
}

void Builder::prefetch_to_write(const Pointer& address) {
  request_line(state().ir, address, /*to_write=*/true, 1);
}

Value Builder::math(std::string_view function, const Values& arguments) {
  expect(!arguments.empty(), "a function has arguments");
  const DType dtype = arguments[0].dtype;
  int lanes = 1;
  for (const Value& argument : arguments) {
    expect(argument.dtype == dtype && is_float(dtype) && !is_half(dtype),
           "a function's arguments are all float32 or all float64");
    lanes = std::max(lanes, argument.lanes);
  }
  const std::string symbol = std::string(function) + (dtype == DType::F32 ? "f" : "");
  if (find_symbol(symbol) == nullptr) {
    fail(ErrorKind::Internal, "internal error: kernels cannot call {}", symbol);
  }
  if (lanes == 1) return call_on_scalars(symbol, arguments);

  // A call overwrites every vector register, so the lanes wait in memory.
  const Pointer slots = local(dtype, lanes * std::ssize(arguments));
  for (int i = 0; i < std::ssize(arguments); ++i) {
    store(slots + i * lanes, splat(arguments[i], lanes));
  }
  loop(index(0), index(lanes), 1, [&](const Value& lane) {
    Values scalars;
    for (int i = 0; i < std::ssize(arguments); ++i) {
      scalars.push_back(load(slots + lane + i * lanes));
    }
    store(slots + lane, call_on_scalars(symbol, scalars));
  });
  return load(slots, lanes);
}

}  // namespace vitrify::cpu

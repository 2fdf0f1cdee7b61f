#pragma once

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/LLVMContext.h>
#include <llvm/IR/Module.h>

#include "codegen/builder.h"

/// LLVM's side of a module and of a builder. Only this folder and the targets' builders see it.
namespace vitrify::codegen {

struct Module::State {
  Machine machine;
  llvm::LLVMContext context;
  llvm::Module module{"kernel", context};
};

/// From LLVM 21 on, `CreateIntrinsic(id, {}, {})` is ambiguous, and 18 has no shorter form.
struct IrBuilder : llvm::IRBuilder<> {
  using llvm::IRBuilder<>::IRBuilder;
  using llvm::IRBuilder<>::CreateIntrinsic;

  llvm::CallInst* CreateIntrinsic(llvm::Intrinsic::ID id, std::nullptr_t, std::nullptr_t) {
    return CreateIntrinsic(id, llvm::ArrayRef<llvm::Type*>(), llvm::ArrayRef<llvm::Value*>());
  }
};

struct Builder::State {
  State(const Machine& machine, const Declare& declare);

  /// The type of a value in registers.
  llvm::Type* type(DType dtype, int lanes = 1);
  /// The type of a value in memory, where a bool is a byte.
  llvm::Type* stored_type(DType dtype, int lanes = 1) {
    return type(dtype == DType::Bool ? DType::U8 : dtype, lanes);
  }
  llvm::BasicBlock* new_block() { return llvm::BasicBlock::Create(ir.getContext(), "", function); }
  std::unique_ptr<Module::State> product;
  llvm::Function* function = nullptr;
  IrBuilder ir;
  /// Inserts in the entry block, which holds the locals and reads the arguments.
  llvm::IRBuilder<> entry;
};

inline llvm::IRBuilder<>& ir_of(const Value& value) { return value.builder->state().ir; }

/// A value of the same dtype and lanes as `model`.
inline Value like(const Value& model, llvm::Value* raw) {
  return {model.builder, raw, model.dtype, model.lanes};
}

inline void mark_invariant(llvm::LoadInst* load) {
  load->setMetadata(llvm::LLVMContext::MD_invariant_load,
                    llvm::MDNode::get(load->getContext(), {}));
}

}  // namespace vitrify::codegen

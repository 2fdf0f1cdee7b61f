#pragma once

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/LLVMContext.h>
#include <llvm/IR/Module.h>

#include <map>

#include "jit/builder.h"

/// LLVM's side of a module and of a builder. Private to this folder.
namespace vitrify::jit {

struct Module::State {
  Isa isa;
  llvm::LLVMContext context;
  llvm::Module module{"kernel", context};
};

struct Builder::State {
  explicit State(const Target& for_target);

  /// The type of a value in registers.
  llvm::Type* type(DType dtype, int lanes = 1);
  /// The type of a value in memory, where a bool is a byte.
  llvm::Type* stored_type(DType dtype, int lanes = 1) {
    return type(dtype == DType::Bool ? DType::U8 : dtype, lanes);
  }
  llvm::BasicBlock* new_block() { return llvm::BasicBlock::Create(ir.getContext(), "", function); }
  /// Entry `index` of the array that is the kernel's argument `position`.
  llvm::Value* read_on_entry(unsigned position, int index, llvm::Type* element);

  Target target;
  std::unique_ptr<Module::State> product;
  llvm::Function* function = nullptr;
  llvm::IRBuilder<> ir;
  /// Inserts in the entry block, which holds the locals and reads the arguments.
  llvm::IRBuilder<> entry;
  std::map<std::pair<unsigned, int>, llvm::Value*> entry_reads;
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

}  // namespace vitrify::jit

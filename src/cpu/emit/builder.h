#pragma once

#include <map>
#include <string_view>
#include <utility>

#include "codegen/builder.h"
#include "cpu/isa.h"

namespace llvm {
class Type;
}

namespace vitrify::cpu {

/// Builds a function of type `KernelFunction`. Each argument is read once, on entry, wherever it is
/// asked for.
class Builder final : public codegen::Builder {
 public:
  using Value = codegen::Value;
  using Values = codegen::Values;
  using Pointer = codegen::Pointer;

  explicit Builder(const Target& target);

  /// That which made a value or a pointer.
  static Builder& of(const auto& made) { return static_cast<Builder&>(*made.builder); }

  const Target& target() const { return target_; }

  Pointer buffer(int slot, DType dtype, bool read_only) override;
  Value size(int symbol) override;
  void raise(Fault fault) override;
  Value math(std::string_view function, const Values& arguments) override;
  Value task();
  Value streak();
  Pointer scratch(DType dtype, int64_t byte_offset);
  /// From now on a slot's buffer starts at `start`, which need not lie within the scratch memory
  /// that holds a part of it.
  void place_in_scratch(int slot, const Pointer& start) { in_scratch_[slot] = start.raw; }
  bool is_in_scratch(int slot) const { return in_scratch_.contains(slot); }
  /// From now on `scratch` counts from this many bytes further on.
  void skip_scratch(int64_t bytes) { skipped_bytes_ += bytes; }

  /// Asks for a line to be brought into the cache of `level` 1 or 2. Any address is safe.
  void prefetch(const Pointer& address, int level);
  /// Asks for a line, and for other cores to give up their copies of it.
  void prefetch_to_write(const Pointer& address);
  /// Keeps LLVM from moving instructions past this point, which could leave it short of registers.
  void keep_order();
  /// Calls a routine of the library, whose parameters are a pointer and int64s.
  void call(std::string_view routine, const Pointer& memory, const Values& numbers);

 private:
  /// Entry `index` of the array that is the kernel's argument `position`.
  llvm::Value* read_on_entry(unsigned position, int index, llvm::Type* element);

  Target target_;
  std::map<std::pair<unsigned, int>, llvm::Value*> entry_reads_;
  std::map<int, llvm::Value*> in_scratch_;
  int64_t skipped_bytes_ = 0;
};

}  // namespace vitrify::cpu

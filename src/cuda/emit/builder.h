#pragma once

#include <string>
#include <vector>

#include "codegen/arithmetic.h"
#include "cuda/arch.h"

namespace vitrify::cuda {

/// The parameters of every kernel, after its slots and before its sizes.
enum Parameter : uint8_t {
  Scratch,
  /// In the host's memory, a word for each bit of `Fault`.
  FaultWords,
  /// In the card's memory, a word that is set by any fault.
  Halted,
  OtherParameters,
};

/// A place in shared memory: an int32, and a number that becomes the instruction's displacement.
struct SharedAddress {
  codegen::Value base;
  int offset = 0;
};

/// Builds a kernel of scalars, one thread's work. All that LLVM spells differently between its
/// releases, or lacks, is inline PTX in builder.cpp.
class Builder final : public codegen::Builder {
 public:
  using Value = codegen::Value;
  using Values = codegen::Values;
  using Pointer = codegen::Pointer;

  /// `instruction` is the one that the kernel will use, if any.
  Builder(int slots, int symbols, int threads, DType index_dtype,
          const MatrixInstruction* instruction);

  /// That which made a value.
  static Builder& of(const Value& value) { return static_cast<Builder&>(*value.builder); }

  Pointer buffer(int slot, DType dtype, bool read_only) override;
  Value size(int symbol) override;
  void raise(Fault fault) override;
  Value math(std::string_view function, const Values& arguments) override;
  Value convert_half(const Value& value, DType dtype) override;

  Pointer scratch(DType dtype) { return buffer(slots_ + Scratch, dtype, false); }
  Value is_halted();
  /// Whether any code so far can report a fault.
  bool may_raise() const { return may_raise_; }

  // Int32s.
  Value number(int64_t value) { return constant(Scalar::integer(DType::I32, value)); }
  Value thread();
  Value lane() { return thread() & (warp_size - 1); }
  Value warp() { return unsigned_div(thread(), warp_size); }
  /// As an index.
  Value block();
  Value to_index(const Value& value) const { return convert(value, machine().index_dtype); }

  /// `0 <= index < bound`, in one comparison.
  Value is_within(const Value& index, const Value& bound);

  /// Int32s that the kernel can read.
  Pointer table(const std::vector<int32_t>& numbers);

  // These move neighbouring elements in one instruction, and so must be aligned to their total
  // size.
  Values load_vector(const Pointer& from, int count);
  void store_vector(const Pointer& to, const Values& values);
  /// Elements of 32 or 64 bits.
  Values load_shared(const SharedAddress& from, DType dtype, int count);
  void store_shared(const SharedAddress& to, const Values& values);

  /// The start of the block's shared memory, of which the caller uses `bytes`.
  Value shared_memory(int64_t bytes);
  int64_t shared_bytes() const { return shared_bytes_; }
  void barrier();
  /// At the start of a loop's body, keeps ptxas from copying that for each trip.
  void forbid_unrolling();

  /// Starts copying a chunk, or zeros unless `is_valid`.
  void copy_async(const SharedAddress& to, const Pointer& from, const Value& is_valid);
  /// Closes a group of copies.
  void commit_copies();
  /// Waits until at most `groups` of this thread's groups are unfinished.
  void wait_for_copies(int groups);

  /// Another lane's value: that of `lane() ^ mask`, or of `source`.
  Value shuffle_xor(const Value& value, int mask);
  Value shuffle_from(const Value& value, const Value& source);

  /// An int32 from each of `count` matrices of 8 chunks. Lane i names row i % 8 of matrix i / 8.
  Values load_matrices(const SharedAddress& row, bool transposed, int count = 4);
  /// Four `sums` plus the product of four int32s by two. A sparse one takes a fifth, of places, by
  /// four.
  Values multiply_matrices(const MatrixInstruction& instruction, const Values& left,
                           const Values& right, const Values& sums);

  // A warp group's products run by themselves, until they are waited for. No other instruction
  // may touch their registers meanwhile, so those pass through both ends of the batch.

  /// Says where a tile lies whose rows have 4 or 8 swizzled chunks, from one of its first row on.
  Value describe_tile(const Value& start, int chunks);
  Values begin_batch(const Values& registers);
  /// `left` is a tile's description, or four int32s. There are four sums for each 8 columns.
  Values multiply_tiles(const MatrixInstruction& instruction, const Values& left,
                        const Value& right, const Values& sums);
  void commit_batch();
  /// Waits until at most `batches` are unfinished.
  Values wait_for_batches(const Values& sums, int batches);
  /// Lets such products see what this thread's copies have brought.
  void publish_copies();

  // Pairs of 16-bit floats, in an int32.

  Value pack_pair(Element element, const Value& low, const Value& high);
  Value mul_add_pairs(Element element, const Value& a, const Value& b, const Value& c);
  /// `(bits & mask) ^ flips`, in one instruction.
  Value mask_and_flip(const Value& bits, uint32_t mask, uint32_t flips);
  /// Each hexadecimal digit of `selector` picks a byte of `low` or, from 4 on, of `high`.
  Value pick_bytes(const Value& low, const Value& high, const Value& selector);

  Value round_to_tf32(const Value& bits);
  /// Within 2 units in the last place, and 0 where the result would be subnormal.
  Value exp2(const Value& x);
  /// The larger float32. It passes over a NaN.
  Value larger(const Value& a, const Value& b);

 private:
  enum class Effects : uint8_t { None, Memory, Warp };

  /// `$0` and on are the results, and then the arguments. The first `updated` arguments are in the
  /// results' registers.
  Values ptx(const std::string& text, const std::vector<DType>& results, const Values& arguments,
             Effects effects, size_t updated = 0);
  Values update(const std::string& text, const Values& registers, const Values& others = {});
  Value address_of(const Pointer& pointer);
  Value shuffle(std::string_view mode, const Value& value, const Value& selector);

  int slots_;
  bool may_raise_ = false;
  int64_t shared_bytes_ = 0;
};

}  // namespace vitrify::cuda

#pragma once

#include <map>
#include <string>
#include <vector>

#include "codegen/arithmetic.h"
#include "cuda/schedule/kernel.h"

namespace vitrify::cuda {

/// The parameters of every kernel, after its slots. Its sizes follow, and then its tensor maps.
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

struct TileProduct {
  bool replaces_sums = false;
  bool right_is_transposed = false;  ///< Whether its rows in shared memory lie across the depth.
};

/// Builds a kernel of scalars, one thread's work. All that LLVM spells differently between its
/// releases, or lacks, is inline PTX in builder.cpp.
class Builder final : public codegen::Builder {
 public:
  using Value = codegen::Value;
  using Values = codegen::Values;
  using Pointer = codegen::Pointer;

  /// `symbols` is how many sizes the kernel takes.
  Builder(const ScheduledKernel& kernel, int symbols, DType index_dtype);

  /// That which made a value.
  static Builder& of(const Value& value) { return static_cast<Builder&>(*value.builder); }

  Pointer buffer(int slot, DType dtype, bool read_only) override;
  Value size(int symbol) override;
  void raise(Fault fault) override;
  Value math(std::string_view function, const Values& arguments) override;
  Value convert_half(const Value& value, DType dtype) override;
  Value estimate_exp(const Value& x) override;
  Value estimate_reciprocal(const Value& x) override;

  /// No thread may touch global memory before this, but for what no kernel of its program writes.
  void wait_for_earlier_kernels();

  Pointer scratch(DType dtype) { return buffer(slots_ + Scratch, dtype, false); }
  Value is_halted();
  /// Whether any code so far can report a fault.
  bool may_raise() const { return may_raise_; }

  // Int32s.
  Value number(int64_t value) { return constant(Scalar::integer(DType::I32, value)); }
  Value thread();
  Value lane() { return thread() & (warp_size - 1); }
  Value warp() { return unsigned_div(thread(), warp_size); }
  /// As `warp`, but ptxas sees that all lanes agree, and so may use its uniform registers.
  Value uniform_warp() { return shuffle_from(warp(), number(0)); }
  // Indices.
  Value block();
  Value blocks();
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
  /// Keeps ptxas from interleaving the code before this with the code after it.
  void forbid_interleaving();

  /// Starts copying a chunk, or zeros unless `is_valid`.
  void copy_async(const SharedAddress& to, const Pointer& from, const Value& is_valid);
  /// Closes a group of copies.
  void commit_copies();
  /// Waits until at most `groups` of this thread's groups are unfinished.
  void wait_for_copies(int groups);

  /// Runs `body` in one lane of the warp, all of whose lanes must come here.
  void in_one_lane(const std::function<void()>& body);
  /// Lends this warp group's registers above `count` to others, or else borrows up to it.
  void resize_registers(int count, bool borrows);

  // An `mbarrier` takes 8 bytes of shared memory. Its phase ends once it has had its arrivals, and
  // the bytes that those have announced.

  void create_mbarrier(const Value& address, int arrivals);
  void arrive_as_warp(const Value& mbarrier);
  void arrive_and_announce(const Value& mbarrier, const Value& bytes);
  /// Waits for the end of the last phase of this parity. Phase -1 has ended at the start.
  void wait_for_phase(const Value& mbarrier, const Value& parity);

  void prefetch_map(int map);
  /// Starts copying a box. Its coordinates are int32s, and its taps int16s.
  void copy_box(const Value& to, int map, const Values& coordinates, const Values& taps,
                const Value& mbarrier);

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

  /// Says where a tile lies whose rows have 4 or 8 swizzled chunks, from `offset` bytes on.
  /// If its rows lie across the depth, they go on in other tiles, `panel_bytes` apart.
  Value describe_tile(const Value& start, int chunks, int offset, int panel_bytes = chunk_bytes);
  Values begin_batch(const Values& registers);
  /// `left` is a tile's description, or four int32s. There are four sums for each 8 columns.
  Values multiply_tiles(const MatrixInstruction& instruction, const Values& left,
                        const Value& right, const Values& sums, TileProduct how = {});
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

  /// Any value will do.
  Value undefined(DType dtype);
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
  Value address_of_map(int map);
  /// The pair of two 16-bit floats, if both came from float32.
  Value round_together(const Value& low, const Value& high);
  Value shuffle(std::string_view mode, const Value& value, const Value& selector);

  int slots_;
  int symbols_;
  bool has_narrow_results_;
  std::map<std::pair<llvm::Value*, DType>, Value> unrounded_;  ///< By what it was rounded to.
  bool may_raise_ = false;
  int64_t shared_bytes_ = 0;
};

}  // namespace vitrify::cuda

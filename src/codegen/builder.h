#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "base/fault.h"
#include "codegen/module.h"

namespace llvm {
class Function;
class Module;
class Value;
}  // namespace llvm

namespace vitrify::codegen {

class Builder;

/// A scalar or a vector in the function being built. A `Bool` is a mask, one bit in each lane, and
/// a 16-bit float is its bits. Wherever a scalar meets a vector, it is repeated in each lane.
struct Value {
  Builder* builder = nullptr;
  llvm::Value* raw = nullptr;
  DType dtype = DType::I64;
  int lanes = 1;

  explicit operator bool() const { return raw != nullptr; }
  /// The value, if this is an integer or bool scalar that is known now.
  std::optional<int64_t> constant() const;
  /// The value of every lane, if they are equal and known now. Nothing for a 16-bit float.
  std::optional<Scalar> uniform_constant() const;
};

using Values = std::vector<Value>;

/// The address of an element. It need be aligned only to that element.
struct Pointer {
  Builder* builder = nullptr;
  llvm::Value* raw = nullptr;
  DType dtype = DType::U8;
  /// Nothing writes to this memory while the kernel runs, so loads from it may move freely.
  bool read_only = false;

  /// Steps by elements. The result may lie outside the buffer, as long as it is not accessed.
  Pointer operator+(const Value& elements) const;
  Pointer operator+(int64_t elements) const;
};

/// How often a condition holds. Rare code is placed, and given registers, after the rest.
enum class Odds : uint8_t { Even, Rare };

/// Builds one kernel. Arithmetic is exactly as written: nothing is reassociated or contracted.
/// Operations on constants fold, and so do adding an integer 0 and multiplying by an integer 0
/// or 1.
///
/// A target derives its own, which supplies its ABI and adds its instructions.
class Builder {
 public:
  /// Adds the kernel's function to a module.
  using Declare = std::function<llvm::Function*(llvm::Module&)>;

  virtual ~Builder();
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  const Machine& machine() const;
  /// Ends the function and hands it over. The builder is then spent.
  Module finish();

  // The ABI.

  virtual Pointer buffer(int slot, DType dtype, bool read_only) = 0;
  /// A symbol's value, as an index.
  virtual Value size(int symbol) = 0;
  /// Sets `fault` in the error word.
  virtual void raise(Fault fault) = 0;
  /// A function of the C library, such as "atan2", of float32 or float64.
  virtual Value math(std::string_view function, const Values& arguments) = 0;
  /// Converts between float32 and a 16-bit float, if the target has its own way to.
  virtual Value convert_half(const Value& /*value*/, DType /*dtype*/) { return {}; }
  // These give nothing unless the kernel's results are too narrow to show their error. They take
  // float32. The reciprocal is zero where it would be subnormal.
  virtual Value estimate_exp(const Value& /*x*/) { return {}; }
  virtual Value estimate_reciprocal(const Value& /*x*/) { return {}; }

  /// Sets `fault` in the error word if any lane of `condition` is true.
  void raise_if(const Value& condition, Fault fault);

  Value constant(Scalar value, int lanes = 1);
  /// A scalar of the machine's `index_dtype`.
  Value index(int64_t value);
  /// The int64 vector 0, 1, ... `lanes - 1`.
  Value iota(int lanes);
  /// The mask whose first `count` lanes are true. `count` is an int64 scalar in [0, lanes].
  Value leading_lanes(const Value& count, int lanes);

  /// An array on the stack, aligned to a cache line, that lasts for the whole call.
  Pointer local(DType dtype, int64_t count);

  // `active`, if given, is an int64 scalar in [1, lanes]: only that many leading lanes touch
  // memory, and a load gives zeros in the rest. A constant count costs no mask.
  Value load(const Pointer& from, int lanes = 1, const Value& active = {});
  void store(const Pointer& to, const Value& value, const Value& active = {});
  /// Lane i is at `i * stride` elements from the pointer.
  Value load_strided(const Pointer& from, const Value& stride, int lanes, const Value& active = {});
  void store_strided(const Pointer& to, const Value& stride, const Value& value,
                     const Value& active = {});
  /// Lane i is at `offsets[i]` elements from the pointer.
  Value gather(const Pointer& from, const Value& offsets, const Value& active = {});
  void scatter(const Pointer& to, const Value& offsets, const Value& value,
               const Value& active = {});
  /// Runs `body` for `begin`, `begin + step`, ... below `end`, perhaps never. The body gets the
  /// counter and the carried values, and returns their next values; so does the loop, their last.
  /// With constant bounds and no more than one trip, no loop is emitted.
  Values loop(const Value& begin, const Value& end, int64_t step, const Values& carried,
              const std::function<Values(const Value&, const Values&)>& body);
  void loop(const Value& begin, const Value& end, int64_t step,
            const std::function<void(const Value&)>& body);
  /// Runs one side, by a scalar condition, and gives its results. If the condition is constant,
  /// only that side is emitted.
  Values branch(const Value& condition, const std::function<Values()>& then,
                const std::function<Values()>& otherwise, Odds odds = Odds::Even);
  void when(const Value& condition, const std::function<void()>& then, Odds odds = Odds::Even);

  struct State;  ///< LLVM's side, for this folder and the targets' builders.
  State& state() { return *state_; }

 protected:
  Builder(const Machine& machine, const Declare& declare);

 private:
  std::unique_ptr<State> state_;
};

}  // namespace vitrify::codegen

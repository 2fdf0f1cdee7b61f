#pragma once

#include <initializer_list>

#include "machine.h"
#include "syntax.h"

namespace ptx {

constexpr Type b32{'b', 32}, b64{'b', 64}, f32{'f', 32}, f64{'f', 64}, predicate{'p', 32};

// A handler that maps lanes to lanes, and whether its result has 64 bits.
struct Operation {
  Handler handler = nullptr;
  bool wide = false;
};

enum class Rounding : uint8_t { nearest_even, zero, down, up, nearest_away };

// Turns one statement at a time into instructions. A family of instructions takes the modifiers
// that it models, and the statement is refused if any is left.
class Decoder {
 public:
  using Symbols = std::unordered_map<std::string, uint64_t>;

  Decoder(const Entry& entry, const Symbols& symbols, Program& program);
  void decode();

  std::string_view name() const { return name_; }
  bool take(std::string_view modifier);
  // The index of the modifier that was taken, or -1.
  int take_any(std::initializer_list<std::string_view> choices);
  Type take_type();
  // The last of the modifiers' types, without taking it.
  Type peek_type() const;
  [[noreturn]] void refuse() const;

  size_t operand_count() const { return statement_->operands.size(); }
  const Operand& operand(size_t index) const;
  // The elements of a list of `count`; a lone operand serves as a list of one.
  const Operand* elements(size_t index, size_t count) const;

  // Bits beyond a narrow type are unspecified in a `source`, and follow its sign in `extended`.
  Value source(const Operand& from, Type type);
  Value source(size_t index, Type type) { return source(operand(index), type); }
  Value extended(Value value, Type type);
  Value constant(uint64_t bits, bool wide = false);
  Value temporary(bool wide);
  // The flag that add.cc sets and addc reads: zero or one.
  Value carry();
  bool is_wide(Value value) const { return wide_[value]; }
  // The register of an address, to which `offset` must be added.
  Value base(size_t index, int64_t& offset);
  size_t label(const Operand& target) const;

  Value apply(Operation operation, std::initializer_list<Value> inputs, uint32_t mode = 0);
  Instruction& emit(Handler handler, const std::vector<Value>& outputs,
                    const std::vector<Value>& inputs, Flow flow = Flow::plain);
  Instruction& last() { return program_.instructions.back(); }
  // Makes a value the content of a register, extending it if the register is wider.
  void assign(const Operand& to, Value value, Type type);
  void assign(Value value, Type type) { assign(operand(0), value, type); }

 private:
  void decode(const Statement& statement);
  Value find_register(const std::string& name);
  Value special(const std::string& name);
  Value add_value(bool wide, bool temporary);

  const Entry& entry_;
  const Symbols& symbols_;
  Program& program_;
  std::vector<bool> wide_, temporary_;
  std::unordered_map<const void*, Value> registers_;
  std::unordered_map<uint64_t, Value> constants_[2];

  const Statement* statement_ = nullptr;
  std::string_view name_;
  std::vector<std::string_view> modifiers_;
  Value guard_ = no_value, carry_ = no_value;
};

// Each returns false, having taken nothing, if the statement is of another family.
bool decode_access(Decoder& decoder);
bool decode_bulk(Decoder& decoder);
bool decode_collective(Decoder& decoder);
bool decode_conversion(Decoder& decoder);
bool decode_floating(Decoder& decoder);
bool decode_integer(Decoder& decoder);
bool decode_matrix(Decoder& decoder);
bool decode_staging(Decoder& decoder);

// Converts between floating-point formats. The value is not a pair.
Value convert_float(Decoder& decoder, Value value, Type to, Type from,
                    Rounding rounding = Rounding::nearest_even);
Value flush_subnormal(Decoder& decoder, Value value, Type type);
Value saturate(Decoder& decoder, Value value, Type type);
Value pack_halves(Decoder& decoder, Value low, Value high);
// Finishes a setp: combines the comparison with the optional predicate, and assigns it.
void assign_comparison(Decoder& decoder, Value comparison);

}  // namespace ptx

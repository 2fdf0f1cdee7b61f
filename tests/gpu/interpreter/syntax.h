// PTX as it is written, before any meaning is given to its instructions.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace ptx {

enum class Space : uint8_t { generic, global, shared, local, parameter };

struct Type {
  // b: bits, u: unsigned, s: signed, f: IEEE, g: bfloat16, t: tf32, p: predicate.
  char kind = 0;
  int bits = 0;
  bool pair = false;  // Two numbers of `bits` each in one register.

  bool wide() const { return bits == 64; }
  bool is_float() const { return kind == 'f' || kind == 'g' || kind == 't'; }
  bool operator==(const Type&) const = default;
};

// The kind is zero if the word is not a type.
Type type_named(std::string_view word);

struct Operand {
  enum Kind : uint8_t { symbol, integer, float32, float64, list, address };
  Kind kind = symbol;
  bool negated = false;
  std::string name;            // A symbol's, or that of an address's base.
  uint64_t bits = 0;           // A number's, or an offset from the name.
  std::vector<Operand> parts;  // Both `{a, b}` and `a|b` are lists. An address's coordinates.
};

struct Statement {
  int line = 0;
  int scope = 0;
  Operand guard;
  std::string opcode;
  std::vector<Operand> operands;
};

struct Variable {
  std::string name;
  Space space = Space::global;
  uint32_t size = 0;  // Zero for dynamic shared memory.
  uint32_t alignment = 1;
  std::vector<uint8_t> initial;
};

struct Scope {
  int parent = -1;
  std::unordered_map<std::string, bool> registers;  // Whether each has 64 bits.
  std::unordered_map<std::string, size_t> labels;   // The statement that follows each.
};

struct Entry {
  std::string name;
  std::vector<Variable> variables;  // The parameters are among them, in order.
  std::vector<Scope> scopes;
  std::vector<Statement> statements;
  uint32_t most_threads = 1024;
  uint32_t required_threads = 0;
};

struct Source {
  int version = 0;
  int target = 0;
  std::vector<Variable> variables;
  std::vector<Entry> entries;
};

Source parse(std::string_view text);

}  // namespace ptx

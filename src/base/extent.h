#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace vitrify {

/// A closed interval. The ends of `int64_t` stand for the infinities.
struct Range {
  int64_t low = INT64_MIN;
  int64_t high = INT64_MAX;
  auto operator<=>(const Range&) const = default;
};

struct Atom;
using AtomPointer = std::shared_ptr<const Atom>;

/// A coefficient times a sorted product of atoms.
struct Term {
  int64_t coefficient;
  std::vector<AtomPointer> factors;
};

/// An integer that may be unknown until a call: a polynomial over opaque atoms, kept in one
/// canonical form, so `==` proves two extents equal (and `!=` proves nothing).
///
/// Sizes are built from *symbols*, which a call binds. Indices also hold *variables*, which loops
/// bind. A remainder is written `a - b * (a // b)`, so splitting an index into several and joining
/// them again cancels by plain arithmetic.
class Extent {
 public:
  Extent(int64_t constant = 0)
      : constant_(constant) {}  // NOLINT(*-explicit-*): numbers are extents
  static Extent symbol(int id, Range range);
  /// A variable that runs over `[0, bound)`. The bound holds no variable.
  static Extent variable(int id, const Extent& bound);
  static Extent of(const AtomPointer& atom) { return sum(0, {{1, {atom}}}); }
  /// The sum of `constant` and `terms`, in any order.
  static Extent sum(int64_t constant, std::vector<Term> terms);

  int64_t constant_term() const { return constant_; }
  std::span<const Term> terms() const;
  bool is_constant() const { return !terms_; }
  std::optional<int64_t> constant() const;
  /// The atom, if this is one atom and no more.
  const Atom* as_atom() const;

  bool has_variables() const;
  bool depends_on(int variable) const;
  /// The ids of the variables within, ascending.
  std::vector<int> variables() const;
  /// Calls `visit` on each atom, nested ones first.
  void for_each_atom(const std::function<void(const Atom&)>& visit) const;

  /// Replaces each symbol or variable for which `replacement` has a value, all at once.
  Extent substitute(const std::function<std::optional<Extent>(const Atom&)>& replacement) const;
  Extent substitute(int variable, const Extent& replacement) const;

  /// The value, given each symbol's by id, with variables at zero. Throws on overflow.
  int64_t evaluate(std::span<const int64_t> symbols) const;
  /// An interval that holds every value that this can take.
  Range range() const;

  std::string to_string() const;

  /// Structural order, for use as a key. For numeric order see `provably_less_equal`.
  std::strong_ordering operator<=>(const Extent& other) const;
  bool operator==(const Extent& other) const { return (*this <=> other) == 0; }

 private:
  int64_t constant_;
  std::shared_ptr<const std::vector<Term>> terms_;
};

struct Atom {
  enum class Kind : uint8_t { Symbol, Variable, FloorDiv, Max, Min };

  Kind kind;
  int id = 0;    ///< Of a symbol or variable.
  Extent left;   ///< A variable's bound, or the first operand.
  Extent right;  ///< The second operand.
  Range range;
  bool has_variables = false;
};

Extent operator+(const Extent& a, const Extent& b);
Extent operator-(const Extent& a, const Extent& b);
Extent operator-(const Extent& a);
Extent operator*(const Extent& a, const Extent& b);
inline Extent& operator+=(Extent& a, const Extent& b) { return a = a + b; }
inline Extent& operator*=(Extent& a, const Extent& b) { return a = a * b; }

/// Python's `//` and `%`.
Extent floor_div(const Extent& a, const Extent& b);
Extent mod(const Extent& a, const Extent& b);
Extent ceil_div(const Extent& a, const Extent& b);
Extent max(const Extent& a, const Extent& b);
Extent min(const Extent& a, const Extent& b);
/// `a / b`, if that provably leaves no remainder.
std::optional<Extent> divide_exactly(const Extent& a, const Extent& b);

/// True only if `a <= b` whatever the symbols and variables are.
bool provably_less_equal(const Extent& a, const Extent& b);

/// One extent for each axis of a tensor: its sizes, its strides or an index into it.
using Shape = std::vector<Extent>;

Extent product(std::span<const Extent> extents);
Extent dot(std::span<const Extent> a, std::span<const Extent> b);
Shape row_major_strides(const Shape& shape);
std::string to_string(const Shape& shape);

}  // namespace vitrify

#include "base/extent.h"

#include <algorithm>

#include "base/checked.h"
#include "base/polynomial.h"
#include "base/text.h"

namespace vitrify {
namespace {

using Kind = Atom::Kind;

/// A monomial order, highest degree first, so that the first term leads in a division.
std::strong_ordering compare_monomials(const Term& a, const Term& b) {
  if (a.factors.size() != b.factors.size()) return b.factors.size() <=> a.factors.size();
  return std::lexicographical_compare_three_way(
      a.factors.begin(), a.factors.end(), b.factors.begin(), b.factors.end(), polynomial::compare);
}

bool is_infinite(int64_t end) { return end == INT64_MIN || end == INT64_MAX; }

int64_t multiply_ends(int64_t a, int64_t b) {
  if (a == 0 || b == 0) return 0;
  int64_t result = 0;
  if (!is_infinite(a) && !is_infinite(b) && !__builtin_mul_overflow(a, b, &result)) return result;
  return (a < 0) == (b < 0) ? INT64_MAX : INT64_MIN;
}

Range operator*(Range a, Range b) {
  const auto [low, high] =
      std::minmax({multiply_ends(a.low, b.low), multiply_ends(a.low, b.high),
                   multiply_ends(a.high, b.low), multiply_ends(a.high, b.high)});
  return {low, high};
}

Range operator+(Range a, Range b) {
  const auto add = [](int64_t x, int64_t y, int64_t unknown) {
    int64_t result = 0;
    return x == unknown || y == unknown || __builtin_add_overflow(x, y, &result) ? unknown : result;
  };
  return {add(a.low, b.low, INT64_MIN), add(a.high, b.high, INT64_MAX)};
}

Range range_of(Kind kind, Range a, Range b) {
  if (kind == Kind::Max) return {std::max(a.low, b.low), std::max(a.high, b.high)};
  if (kind == Kind::Min) return {std::min(a.low, b.low), std::min(a.high, b.high)};
  if (b.low < 0 || b.high < 1) return {};
  const int64_t least = std::max<int64_t>(b.low, 1);
  const auto divide = [](int64_t end, int64_t by) {
    return is_infinite(end) ? end : checked::floor_div(end, by);
  };
  return {divide(a.low, a.low < 0 ? least : b.high), divide(a.high, a.high < 0 ? b.high : least)};
}

int64_t evaluate(const Atom& atom, std::span<const int64_t> symbols) {
  if (atom.kind == Kind::Variable) return 0;
  if (atom.kind == Kind::Symbol) {
    require(static_cast<size_t>(atom.id) < symbols.size(), "the size s{} has no value", atom.id);
    return symbols[atom.id];
  }
  const int64_t left = atom.left.evaluate(symbols);
  const int64_t right = atom.right.evaluate(symbols);
  if (atom.kind == Kind::FloorDiv) return checked::floor_div(left, right);
  return atom.kind == Kind::Max ? std::max(left, right) : std::min(left, right);
}

std::string print(const AtomPointer& atom) {
  const auto operand = [](const Extent& extent) {
    const bool simple = extent.is_constant() || extent.as_atom();
    return simple ? extent.to_string() : "(" + extent.to_string() + ")";
  };
  switch (atom->kind) {
    case Kind::Symbol: return fmt::format("s{}", atom->id);
    case Kind::Variable: return fmt::format("i{}", atom->id);
    case Kind::FloorDiv:
      return fmt::format("({} // {})", operand(atom->left), operand(atom->right));
    default:
      return fmt::format("{}({}, {})", atom->kind == Kind::Max ? "max" : "min",
                         atom->left.to_string(), atom->right.to_string());
  }
}

}  // namespace

std::strong_ordering polynomial::compare(const AtomPointer& a, const AtomPointer& b) {
  if (a == b) return std::strong_ordering::equal;
  return std::tie(a->kind, a->id, a->left, a->right) <=>
         std::tie(b->kind, b->id, b->left, b->right);
}

Extent polynomial::make_atom(Kind kind, const Extent& left, const Extent& right) {
  return Extent::of(
      std::make_shared<Atom>(Atom{kind, 0, left, right, range_of(kind, left.range(), right.range()),
                                  left.has_variables() || right.has_variables()}));
}

Extent Extent::symbol(int id, Range range) {
  return Extent::of(std::make_shared<Atom>(Atom{Kind::Symbol, id, 0, 0, range}));
}

Extent Extent::variable(int id, const Extent& bound) {
  // Under a bound that may be 0 or 1, the variable still tells which loop an access belongs in.
  if (bound.is_constant() && bound.constant_term() <= 1) return 0;
  const Range range{0, std::max<int64_t>((bound - 1).range().high, 0)};
  return Extent::of(std::make_shared<Atom>(Atom{Kind::Variable, id, bound, 0, range, true}));
}

Extent Extent::sum(int64_t constant, std::vector<Term> terms) {
  std::ranges::sort(terms,
                    [](const Term& a, const Term& b) { return compare_monomials(a, b) < 0; });
  Extent result(constant);
  std::vector<Term> merged;
  for (Term& term : terms) {
    if (term.factors.empty()) {
      result.constant_ = checked::add(result.constant_, term.coefficient);
    } else if (!merged.empty() && compare_monomials(merged.back(), term) == 0) {
      merged.back().coefficient = checked::add(merged.back().coefficient, term.coefficient);
    } else {
      merged.push_back(std::move(term));
    }
  }
  std::erase_if(merged, [](const Term& term) { return term.coefficient == 0; });
  if (!merged.empty()) result.terms_ = std::make_shared<std::vector<Term>>(std::move(merged));
  return result;
}

std::span<const Term> Extent::terms() const { return terms_ ? *terms_ : std::span<const Term>(); }

std::optional<int64_t> Extent::constant() const {
  return terms_ ? std::nullopt : std::optional(constant_);
}

const Atom* Extent::as_atom() const {
  if (constant_ != 0 || terms().size() != 1) return nullptr;
  const Term& term = terms().front();
  return term.coefficient == 1 && term.factors.size() == 1 ? term.factors.front().get() : nullptr;
}

bool Extent::has_variables() const {
  return std::ranges::any_of(terms(), [](const Term& term) {
    return std::ranges::any_of(term.factors, &Atom::has_variables);
  });
}

bool Extent::depends_on(int variable) const {
  for (const Term& term : terms()) {
    for (const AtomPointer& atom : term.factors) {
      if (!atom->has_variables) continue;
      if (atom->kind == Kind::Variable
              ? atom->id == variable
              : atom->left.depends_on(variable) || atom->right.depends_on(variable)) {
        return true;
      }
    }
  }
  return false;
}

std::vector<int> Extent::variables() const {
  std::vector<int> ids;
  for_each_atom([&](const Atom& atom) {
    if (atom.kind == Kind::Variable) ids.push_back(atom.id);
  });
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  return ids;
}

void Extent::for_each_atom(const std::function<void(const Atom&)>& visit) const {
  for (const Term& term : terms()) {
    for (const AtomPointer& atom : term.factors) {
      atom->left.for_each_atom(visit);
      atom->right.for_each_atom(visit);
      visit(*atom);
    }
  }
}

Extent Extent::substitute(
    const std::function<std::optional<Extent>(const Atom&)>& replacement) const {
  if (is_constant()) return *this;
  const auto replace = [&](const Atom& atom) -> std::optional<Extent> {
    if (atom.kind == Kind::Symbol || atom.kind == Kind::Variable) return replacement(atom);
    const Extent left = atom.left.substitute(replacement);
    const Extent right = atom.right.substitute(replacement);
    if (left == atom.left && right == atom.right) return std::nullopt;
    return polynomial::apply(atom.kind, left, right);
  };
  std::vector<Term> result;
  bool changed = false;
  for (const Term& term : terms()) {
    Term kept{term.coefficient, {}};
    std::optional<Extent> replaced;
    for (const AtomPointer& atom : term.factors) {
      if (const std::optional<Extent> value = replace(*atom)) {
        replaced = replaced ? *replaced * *value : *value;
      } else {
        kept.factors.push_back(atom);
      }
    }
    if (!replaced) {
      result.push_back(std::move(kept));
      continue;
    }
    changed = true;
    const Extent part = sum(0, {std::move(kept)}) * *replaced;
    result.insert(result.end(), part.terms().begin(), part.terms().end());
    result.push_back({part.constant_, {}});
  }
  return changed ? sum(constant_, std::move(result)) : *this;
}

Extent Extent::substitute(int variable, const Extent& replacement) const {
  return substitute([&](const Atom& atom) {
    const bool matches = atom.kind == Kind::Variable && atom.id == variable;
    return matches ? std::optional(replacement) : std::nullopt;
  });
}

int64_t Extent::evaluate(std::span<const int64_t> symbols) const {
  int64_t total = constant_;
  for (const Term& term : terms()) {
    int64_t value = term.coefficient;
    for (const AtomPointer& atom : term.factors) {
      value = checked::multiply(value, vitrify::evaluate(*atom, symbols));
    }
    total = checked::add(total, value);
  }
  return total;
}

Range Extent::range() const {
  Range total{constant_, constant_};
  for (const Term& term : terms()) {
    Range value{term.coefficient, term.coefficient};
    for (const AtomPointer& atom : term.factors) value = value * atom->range;
    total = total + value;
  }
  return total;
}

std::string Extent::to_string() const {
  std::string text;
  const auto append = [&](int64_t coefficient, const std::string& factors) {
    std::string number = fmt::format("{}", coefficient);
    if (coefficient < 0) number.erase(0, 1);
    if (!text.empty()) text += coefficient < 0 ? " - " : " + ";
    if (text.empty() && coefficient < 0) text += '-';
    text += factors.empty() ? number : number == "1" ? factors : number + "*" + factors;
  };
  for (const Term& term : terms()) append(term.coefficient, join(term.factors, "*", print));
  if (constant_ != 0 || text.empty()) append(constant_, "");
  return text;
}

std::strong_ordering Extent::operator<=>(const Extent& other) const {
  if (constant_ != other.constant_ || terms_ == other.terms_) return constant_ <=> other.constant_;
  return std::lexicographical_compare_three_way(
      terms().begin(), terms().end(), other.terms().begin(), other.terms().end(),
      [](const Term& a, const Term& b) {
        return a.coefficient != b.coefficient ? a.coefficient <=> b.coefficient
                                              : compare_monomials(a, b);
      });
}

Extent operator+(const Extent& a, const Extent& b) {
  if (a == 0) return b;
  if (b == 0) return a;
  std::vector<Term> terms(a.terms().begin(), a.terms().end());
  terms.insert(terms.end(), b.terms().begin(), b.terms().end());
  return Extent::sum(checked::add(a.constant_term(), b.constant_term()), std::move(terms));
}

Extent operator-(const Extent& a) { return a * -1; }

Extent operator-(const Extent& a, const Extent& b) { return a + -b; }

Extent operator*(const Extent& a, const Extent& b) {
  if (a == 1) return b;
  if (b == 1) return a;
  std::vector<Term> terms;
  const auto add_scaled = [&](const Extent& extent, int64_t scale) {
    if (scale == 0) return;
    for (const Term& term : extent.terms()) {
      terms.push_back({checked::multiply(term.coefficient, scale), term.factors});
    }
  };
  add_scaled(a, b.constant_term());
  add_scaled(b, a.constant_term());
  for (const Term& x : a.terms()) {
    for (const Term& y : b.terms()) {
      Term& term = terms.emplace_back(Term{checked::multiply(x.coefficient, y.coefficient), {}});
      std::ranges::merge(x.factors, y.factors, std::back_inserter(term.factors), polynomial::less);
    }
  }
  return Extent::sum(checked::multiply(a.constant_term(), b.constant_term()), std::move(terms));
}

Extent product(std::span<const Extent> extents) {
  Extent result = 1;
  for (const Extent& extent : extents) result *= extent;
  return result;
}

Extent dot(std::span<const Extent> a, std::span<const Extent> b) {
  expect(a.size() == b.size(), "an index has one entry for each stride");
  Extent result;
  for (size_t i = 0; i < a.size(); ++i) result += a[i] * b[i];
  return result;
}

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

std::string to_string(const Shape& shape) {
  return "[" + join(shape, ", ", [](const Extent& extent) { return extent.to_string(); }) + "]";
}

}  // namespace vitrify

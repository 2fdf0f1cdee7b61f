// Floor division, minimum and maximum: a few rewrite rules, and the bounds that justify them.

#include <algorithm>
#include <numeric>

#include "base/checked.h"
#include "base/extent.h"
#include "base/polynomial.h"

namespace vitrify {
namespace {

using Kind = Atom::Kind;

std::optional<Extent> bound(const Extent& extent, bool upper);

std::optional<Extent> bound(const AtomPointer& atom, bool upper) {
  if (!atom->has_variables) return Extent::of(atom);
  if (atom->kind == Kind::Variable) return upper ? atom->left - 1 : 0;
  if (atom->kind == Kind::FloorDiv &&
      (atom->right.has_variables() || atom->right.range().low < 0)) {
    return std::nullopt;
  }
  const std::optional<Extent> left = bound(atom->left, upper);
  const std::optional<Extent> right = bound(atom->right, upper);
  if (!left || !right) return std::nullopt;
  return polynomial::apply(atom->kind, *left, *right);
}

/// A lower or upper bound that holds symbols but no variables.
std::optional<Extent> bound(const Extent& extent, bool upper) {
  Extent total = extent.constant_term();
  for (const Term& term : extent.terms()) {
    Extent value = term.coefficient;
    for (const AtomPointer& atom : term.factors) {
      if (term.factors.size() > 1 && atom->range.low < 0) return std::nullopt;
      const std::optional<Extent> end = bound(atom, upper == (term.coefficient > 0));
      if (!end) return std::nullopt;
      value *= *end;
    }
    total += value;
  }
  return total;
}

bool is_within(const Extent& extent, const Extent& limit) {
  return provably_less_equal(0, extent) && provably_less_equal(extent + 1, limit);
}

/// `a / b`, if that leaves no remainder. `%` would trap on the one quotient that overflows.
std::optional<int64_t> exact_quotient(int64_t a, int64_t b) {
  if (b != -1 && a % b != 0) return std::nullopt;
  return checked::floor_div(a, b);
}

struct Division {
  Extent quotient;
  Extent remainder;
};

/// Takes whole multiples of `divisor` out of `dividend`, term by term.
Division divide(const Extent& dividend, const Extent& divisor) {
  if (const std::optional<int64_t> by = divisor.constant()) {
    std::vector<Term> multiples;
    for (const Term& term : dividend.terms()) {
      if (const std::optional<int64_t> times = exact_quotient(term.coefficient, *by)) {
        multiples.push_back({*times, term.factors});
      }
    }
    const Extent quotient =
        Extent::sum(checked::floor_div(dividend.constant_term(), *by), std::move(multiples));
    return {quotient, dividend - quotient * divisor};
  }
  const Term& lead = divisor.terms().front();
  Division result{0, dividend};
  while (true) {
    const std::span<const Term> terms = result.remainder.terms();
    const auto multiple = std::ranges::find_if(terms, [&](const Term& term) {
      return exact_quotient(term.coefficient, lead.coefficient) &&
             std::ranges::includes(term.factors, lead.factors, polynomial::less);
    });
    if (multiple == terms.end()) return result;
    Term factor{multiple->coefficient / lead.coefficient, {}};
    std::ranges::set_difference(multiple->factors, lead.factors, std::back_inserter(factor.factors),
                                polynomial::less);
    const Extent step = Extent::sum(0, {factor});
    result = {result.quotient + step, result.remainder - step * divisor};
  }
}

/// The greatest monomial that divides both `term` and every term of `divisor`.
Extent common_factor(const Term& term, const Extent& divisor) {
  Term common{std::gcd(term.coefficient, divisor.constant_term()), term.factors};
  if (divisor.constant_term() != 0) common.factors.clear();
  for (const Term& other : divisor.terms()) {
    Term next{std::gcd(common.coefficient, other.coefficient), {}};
    std::ranges::set_intersection(common.factors, other.factors, std::back_inserter(next.factors),
                                  polynomial::less);
    common = std::move(next);
  }
  return Extent::sum(0, {common});
}

/// Divides what `divide` left over, by a divisor that is not negative.
Extent divide_remainder(const Extent& a, const Extent& b) {
  if (is_within(a, b)) return 0;
  for (const Term& term : a.terms()) {
    // (g*q + r) // (g*d) is q // d, where 0 <= r < g.
    const Extent factor = common_factor(term, b);
    if (factor != 1 && factor != b && factor.range().low >= 0) {
      const Division parts = divide(a, factor);
      if (is_within(parts.remainder, factor)) {
        return floor_div(parts.quotient, divide(b, factor).quotient);
      }
    }
    // (x // d + r) // b is (x + d*r) // (d*b).
    const AtomPointer& inner = term.factors.front();
    if (term.coefficient == 1 && term.factors.size() == 1 && inner->kind == Kind::FloorDiv &&
        inner->right.range().low >= 0 && inner->has_variables == a.has_variables()) {
      const Extent rest = a - Extent::of(inner);
      if (rest.is_constant()) return floor_div(inner->left + inner->right * rest, inner->right * b);
    }
  }
  return polynomial::make_atom(Kind::FloorDiv, a, b);
}

}  // namespace

Extent polynomial::apply(Kind kind, const Extent& left, const Extent& right) {
  if (kind == Kind::FloorDiv) return floor_div(left, right);
  return kind == Kind::Max ? max(left, right) : min(left, right);
}

bool provably_less_equal(const Extent& a, const Extent& b) {
  if (a.range().high <= b.range().low) return true;
  if (a.range().low > b.range().high) return false;
  const Extent slack = b - a;
  if (slack.range().low >= 0) return true;
  const std::optional<Extent> least = slack.has_variables() ? bound(slack, false) : std::nullopt;
  return least && least->range().low >= 0;
}

Extent floor_div(const Extent& a, const Extent& b) {
  require(b != 0, "a size is divided by zero");
  if (b == 1) return a;
  if (b.range().high < 0) return floor_div(-a, -b);
  const Division parts = divide(a, b);
  if (parts.remainder == 0) return parts.quotient;
  if (b.range().low < 0) return polynomial::make_atom(Kind::FloorDiv, a, b);
  // Dividing by a sum can leave a remainder with more terms than the dividend had.
  if (!a.has_variables() && parts.remainder.terms().size() > a.terms().size()) {
    return polynomial::make_atom(Kind::FloorDiv, a, b);
  }
  return parts.quotient + divide_remainder(parts.remainder, b);
}

Extent mod(const Extent& a, const Extent& b) { return a - b * floor_div(a, b); }

Extent ceil_div(const Extent& a, const Extent& b) { return floor_div(a + b - 1, b); }

Extent max(const Extent& a, const Extent& b) {
  if (provably_less_equal(b, a)) return a;
  if (provably_less_equal(a, b)) return b;
  return polynomial::make_atom(Kind::Max, std::min(a, b), std::max(a, b));
}

Extent min(const Extent& a, const Extent& b) {
  if (provably_less_equal(a, b)) return a;
  if (provably_less_equal(b, a)) return b;
  return polynomial::make_atom(Kind::Min, std::min(a, b), std::max(a, b));
}

std::optional<Extent> divide_exactly(const Extent& a, const Extent& b) {
  if (b == 0) return std::nullopt;
  const Division parts = divide(a, b);
  return parts.remainder == 0 ? std::optional(parts.quotient) : std::nullopt;
}

}  // namespace vitrify

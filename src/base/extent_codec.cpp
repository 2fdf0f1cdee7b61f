#include "base/extent_codec.h"

#include <cstring>

#include "base/error.h"

namespace vitrify {
namespace {

using enum Atom::Kind;

Extent decode_atom(std::span<const int64_t>& numbers) {
  const auto kind = static_cast<Atom::Kind>(decode_number(numbers));
  if (kind == Symbol) {
    const auto id = static_cast<int>(decode_number(numbers));
    return Extent::symbol(id, Range{decode_number(numbers), decode_number(numbers)});
  }
  const Extent left = decode_extent(numbers);
  const Extent right = decode_extent(numbers);
  if (kind == FloorDiv) return floor_div(left, right);
  return kind == Max ? max(left, right) : min(left, right);
}

}  // namespace

void encode(const Extent& extent, std::vector<int64_t>& numbers) {
  numbers.insert(numbers.end(), {extent.constant_term(), std::ssize(extent.terms())});
  for (const Term& term : extent.terms()) {
    numbers.insert(numbers.end(), {term.coefficient, std::ssize(term.factors)});
    for (const AtomPointer& atom : term.factors) {
      expect(atom->kind != Variable, "a size holds no variable");
      numbers.push_back(static_cast<int64_t>(atom->kind));
      if (atom->kind == Symbol) {
        numbers.insert(numbers.end(), {atom->id, atom->range.low, atom->range.high});
      } else {
        encode(atom->left, numbers);
        encode(atom->right, numbers);
      }
    }
  }
}

Extent decode_extent(std::span<const int64_t>& numbers) {
  Extent sum = decode_number(numbers);
  for (int64_t terms = decode_number(numbers); terms > 0; --terms) {
    Extent term = decode_number(numbers);
    for (int64_t atoms = decode_number(numbers); atoms > 0; --atoms) term *= decode_atom(numbers);
    sum += term;
  }
  return sum;
}

int64_t decode_number(std::span<const int64_t>& numbers) {
  require(!numbers.empty(), "an encoded size is cut short");
  const int64_t number = numbers.front();
  numbers = numbers.subspan(1);
  return number;
}

std::string_view bytes_of(std::span<const int64_t> numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size_bytes()};
}

std::vector<int64_t> numbers_in(std::string_view bytes) {
  std::vector<int64_t> numbers(bytes.size() / sizeof(int64_t));
  if (!numbers.empty()) std::memcpy(numbers.data(), bytes.data(), numbers.size() * sizeof(int64_t));
  return numbers;
}

}  // namespace vitrify

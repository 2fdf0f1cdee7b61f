#pragma once

#include "base/extent.h"

/// What the two halves of `Extent` share: extent.cpp has the ring, extent_division.cpp the atoms
/// that need proofs.
namespace vitrify::polynomial {

std::strong_ordering compare(const AtomPointer& a, const AtomPointer& b);
inline bool less(const AtomPointer& a, const AtomPointer& b) { return compare(a, b) < 0; }

/// An atom over two operands, exactly as given.
Extent make_atom(Atom::Kind kind, const Extent& left, const Extent& right);

/// An operation over two operands, simplified.
Extent apply(Atom::Kind kind, const Extent& left, const Extent& right);

}  // namespace vitrify::polynomial

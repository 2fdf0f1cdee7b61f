#pragma once

#include <memory>
#include <utility>

#include "graph/graph.h"
#include "kernel/kernel.h"

namespace vitrify::fusion {

class KernelBuilder;

/// A target's own operation, as fusion sees it: it starts a kernel, reads its matrices from memory
/// by itself, and takes elementwise work as its epilogue. The defaults are those of
/// `op::Attention`.
class Product : public TargetOperation {
 public:
  /// How many of the leading operands are matrices. The body computes any others.
  virtual size_t matrices() const { return 3; }
  /// Whether it can read a matrix that lies at `offset`. If not, it gets a row-major copy.
  virtual bool can_read(size_t operand, const Type& type, const Extent& offset) const = 0;
  /// Whether the result's batch axes lie as the left side's do. If not, it is row-major.
  virtual bool follows_left_side() const { return true; }
  /// Whether its kernel can take in `reduce` of its epilogue, whose rank is `rank`. If
  /// `shares_terms`, something else may need what is folded too.
  virtual bool can_reduce(const op::Reduce& /*reduce*/, int /*rank*/, bool /*shares_terms*/) const {
    return false;
  }
  /// Whether code that Vitrify did not generate computes it. That takes no epilogue, and touches
  /// only weights and temporaries, whose addresses seldom change.
  virtual bool is_foreign() const { return false; }
  /// Adds the loops and the operands to a kernel that has its epilogue.
  virtual void lower(KernelBuilder& builder) const = 0;
};

/// A product that is its `Attributes`, a struct with a `name`, and nothing else.
template <typename Attributes>
class ProductOf : public Product, public Attributes {
 public:
  explicit ProductOf(Attributes attributes) : Attributes(std::move(attributes)) {}

  std::string_view name() const override { return Attributes::name; }
  std::strong_ordering compare(const TargetOperation& other) const override {
    return static_cast<const Attributes&>(*this) <=>
           static_cast<const Attributes&>(static_cast<const ProductOf&>(other));
  }
};

template <typename Definition, typename Attributes>
op::Target define(Attributes attributes) {
  return {{std::make_shared<const Definition>(std::move(attributes))}};
}

/// The attributes of a node's or a kernel's operation, if that is a `ProductOf` them.
template <typename Attributes>
const Attributes* attributes_of(const op::Target* operation) {
  if (operation == nullptr || operation->definition->name() != Attributes::name) return nullptr;
  return static_cast<const ProductOf<Attributes>*>(operation->definition.get());
}

inline const Product* as_product(const Node& node) {
  const auto* own = node.as<op::Target>();
  return own != nullptr ? static_cast<const Product*>(own->definition.get()) : nullptr;
}

/// Whether the address of a row and a step along it are independent, as a register tile needs.
inline bool has_independent_rows(const Type& type, const Extent& offset) {
  return !terms_with(offset, {type.rank() - 1}).depends_on(type.rank() - 2);
}

}  // namespace vitrify::fusion

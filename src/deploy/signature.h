#pragma once

#include <span>
#include <string>
#include <vector>

#include "file/archive.h"

namespace vitrify::deploy {

/// One input or output of a call.
struct Port {
  std::string name;
  Type type;
  /// Bounds on each size, and the sizes for which the code is tuned. INT64_MAX is no bound.
  Integers min_shape;
  Integers opt_shape;
  Integers max_shape;
  /// Each size as text, such as "3" or "2*batch".
  std::vector<std::string> dimensions;
  bool is_written = false;  ///< Of an input that a call overwrites.
};

/// What a call takes and gives.
class Signature {
 public:
  /// Throws unless the inputs' shapes determine every symbol that is not measured.
  explicit Signature(const file::Archive& archive, size_t entry = 0);

  const std::vector<Port>& inputs() const { return inputs_; }
  const std::vector<Port>& outputs() const { return outputs_; }

  /// Checks the count, dtypes, ranks and sizes, with a message that names the input, and gives the
  /// value of each symbol, or for a measured one its hint. It reads no element.
  Integers bind(std::span<const file::View> inputs) const;
  /// Whether `bind` gives all that the outputs' shapes need. Otherwise they depend on data.
  bool knows_output_shapes() const { return knows_output_shapes_; }
  /// Throws if it depends on data.
  Integers output_shape(size_t position, const Integers& sizes) const;
  /// The optimal sizes, but for those that the inputs' `shapes` give, where they are not empty.
  Integers sizes_beside(std::span<const Integers> shapes) const;

 private:
  /// A symbol is (the size of this axis - `offset`) / `factor`.
  struct Source {
    size_t input;
    size_t axis;
    int64_t factor;
    int64_t offset;
  };

  std::vector<Source> find_sources(int symbol) const;
  static int64_t solve(const Source& source, const Integers& shape);
  /// Says what some symbol of a check that fails would have to be.
  std::string explain_check(const Extent& slack, const Integers& sizes) const;
  std::string explain_mismatch(size_t input, size_t axis, const Integers& sizes) const;
  /// Says what each symbol in `extent` is, and which input made it so.
  std::string origins(const Extent& extent, const Integers& sizes) const;

  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
  std::vector<std::string> symbol_names_;
  std::vector<Symbol> symbols_;
  std::vector<int> measured_;
  std::map<int, Source> sources_;  ///< By symbol.
  bool knows_output_shapes_ = true;
  std::map<Extent, std::string> checks_;
};

}  // namespace vitrify::deploy

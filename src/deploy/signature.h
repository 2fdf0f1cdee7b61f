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
  /// Throws if the inputs' shapes do not determine every symbol.
  explicit Signature(const file::Archive& archive);

  const std::vector<Port>& inputs() const { return inputs_; }
  const std::vector<Port>& outputs() const { return outputs_; }

  /// Checks the count, dtypes, ranks and sizes, with a message that names the input, and gives the
  /// value of each symbol. It reads no element.
  Integers bind(std::span<const file::View> inputs) const;
  Integers output_shape(size_t position, const Integers& sizes) const;

 private:
  /// A symbol is (the size of this axis - `offset`) / `factor`.
  struct Source {
    size_t input;
    size_t axis;
    int64_t factor;
    int64_t offset;
  };

  Source find_source(int symbol) const;
  std::string explain_mismatch(size_t input, size_t axis, const Integers& sizes) const;
  /// Says what each symbol in `extent` is, and which input made it so.
  std::string origins(const Extent& extent, const Integers& sizes) const;

  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
  std::vector<std::string> symbol_names_;
  std::vector<Source> sources_;
  std::map<Extent, std::string> checks_;
};

}  // namespace vitrify::deploy

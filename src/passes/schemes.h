#pragma once

#include <span>
#include <string_view>

#include "graph/formats.h"

namespace vitrify::passes {

/// A way to quantize a layer: one row of the table in schemes.cpp.
struct Scheme {
  /// Where the scales of the activations come from.
  enum class Scales : uint8_t { None, EachCall, Calibration };

  std::string_view name;
  Format weights;
  /// How many weights along the depth share a scale and an offset. With 0, each column has a scale.
  int64_t group = 0;
  Scales scales = Scales::None;
  Format activations = Format::Int8;

  bool is_static() const { return scales == Scales::Calibration; }
  bool allows_sparsity() const { return weights == Format::Int8; }
  bool covers_convolutions() const { return weights == Format::Int8 && scales != Scales::None; }
};

std::span<const Scheme> schemes();

/// Throws if there is none of this name.
const Scheme& scheme_named(std::string_view name);

}  // namespace vitrify::passes

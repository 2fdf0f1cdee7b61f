#pragma once

#include <span>
#include <vector>

#include "graph/graph.h"

/// An interpreter that shares nothing with the compiler: plain loops, in double precision.
namespace vitrify::reference {

struct Array {
  Integers shape;
  std::vector<double> elements;  ///< In row-major order.
  std::vector<Array> items;      ///< Of a branch or a loop.
};

/// The number for which a code stands.
double value_of(const FormatInfo& format, int64_t code);

Integers evaluate(const Shape& shape, const Integers& sizes);
int64_t count_elements(const Integers& shape);

/// Calls `visit` with each index into `shape`, in row-major order.
void for_each_index(const Integers& shape, const std::function<void(const Integers&)>& visit);

/// The value of every node, by its position.
std::vector<Array> interpret(const Graph& graph, const Integers& sizes,
                             const std::vector<Array>& inputs);

}  // namespace vitrify::reference

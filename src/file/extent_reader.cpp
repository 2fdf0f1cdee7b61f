#include "file/extent_reader.h"

#include "file/limits.h"

namespace vitrify::file {
namespace {

/// Stops counting once it is past the limit, as shared atoms can stand for a vast tree.
void count_atoms(const Extent& extent, size_t& count) {
  for (const Term& term : extent.terms()) {
    for (const AtomPointer& atom : term.factors) {
      require_of_file(++count <= limits::atoms, "a size is past the limit of {} atoms",
                      limits::atoms);
      count_atoms(atom->left, count);
      count_atoms(atom->right, count);
    }
  }
}

Extent simple(Extent extent) {
  size_t count = 0;
  count_atoms(extent, count);
  return extent;
}

void limit_magnitude(const Extent& extent, Graph& graph) {
  graph.require_less_equal(extent, limits::size, limits::size_check);
  graph.require_less_equal(-limits::size, extent, limits::size_check);
}

Extent apply(const std::string& function, const Extent& a, const Extent& b, Graph& graph) {
  if (function == "add") return a + b;
  if (function == "mul") return a * b;
  if (function == "max") return max(a, b);
  if (function == "min") return min(a, b);
  if (function != "floor_div") fail(ErrorKind::BadFile, "no size has {}", in_quotes(function));
  graph.require_less_equal(1, b, "a divisor");
  return floor_div(a, b);
}

}  // namespace

Extent read_extent(const Json& json, const SymbolTable& symbols, Graph& graph) {
  if (json.is_number()) return as_integer(json, -limits::size, limits::size);
  if (json.is_string()) {
    const auto found = symbols.find(as_text(json));
    if (found == symbols.end()) {
      fail(ErrorKind::BadFile, "there is no symbol {}", in_quotes(as_text(json)));
    }
    return found->second;
  }
  const Json::array_t& list = as_list(json, limits::atoms + 2);
  require_of_file(list.size() >= 3, "a function of sizes needs two operands or more");
  Extent result = read_extent(list[1], symbols, graph);
  for (const Json& operand : std::span(list).subspan(2)) {
    result = simple(apply(as_text(list[0]), result, read_extent(operand, symbols, graph), graph));
  }
  limit_magnitude(result, graph);
  return result;
}

void limit_shape(const Shape& shape, Graph& graph) {
  require_of_file(shape.size() <= limits::rank, "a rank of {} is past the limit of {}",
                  shape.size(), limits::rank);
  Extent elements = 1;
  for (const Extent& size : shape) {
    // The other sizes of an empty tensor still make its strides.
    elements = simple(elements * max(simple(size), 1));
  }
  limit_magnitude(elements, graph);
}

}  // namespace vitrify::file

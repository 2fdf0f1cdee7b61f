#include "aten/lower.h"

#include <algorithm>

#include "aten/table.h"
#include "graph/print.h"

namespace vitrify::aten {
namespace {

const Table& table() {
  static const Table filled = [] {
    Table all;
    for (const auto add :
         {add_activations, add_arithmetic, add_convolutions, add_creation, add_indexing,
          add_joining, add_logic, add_normalization, add_pooling, add_products, add_quantized,
          add_recurrent, add_reductions, add_resampling, add_scans, add_scatters, add_searches,
          add_sorting, add_views}) {
      add(all);
    }
    return all;
  }();
  return filled;
}

bool has_elements(const std::optional<Type>& type) {
  return type && std::ranges::find(type->shape, Extent(0)) == type->shape.end();
}

/// Rounds a result that was computed in float32, and holds it to the traced type.
Value conform(Tensor result, const Type& traced) {
  Graph& graph = result.graph();
  if (result.dtype() == widened(traced.dtype)) result = result.to(traced.dtype);
  const Type type{result.dtype(), result.shape()};
  const auto typical = [&](const Extent& size) { return graph.estimate(size); };
  if (type.dtype != traced.dtype ||
      !std::ranges::equal(type.shape, traced.shape, {}, typical, typical)) {
    fail(ErrorKind::Unsupported, "the result would be {}, but PyTorch traced {}", to_string(type),
         to_string(traced));
  }
  for (int axis = 0; axis < type.rank(); ++axis) {
    graph.require_equal(type.shape[axis], traced.shape[axis], "a size that PyTorch traced");
  }
  return result.value();
}

std::vector<std::optional<Value>> lower(Graph& graph, const Call& call, const Lowering& lowering) {
  const auto earlier_checks = graph.checks();
  // A result without elements needs no computing, which spares each lowering that case.
  Results results;
  if (std::ranges::any_of(call.results, has_elements)) results = lowering({graph, call});
  results.resize(call.results.size());

  std::vector<std::optional<Value>> values(results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    const std::optional<Type>& traced = call.results[i];
    if (!traced) continue;
    if (!has_elements(traced)) {
      results[i] = Operand(0).to(graph, traced->dtype).broadcast(traced->shape);
    }
    support_only(results[i].has_value(), "result {} is used, and only PyTorch computes it", i);
    values[i] = conform(*results[i], *traced);
  }
  for (const auto& [slack, what] : graph.checks()) {
    support_only(earlier_checks.contains(slack) || graph.estimate(slack) >= 0,
                 "the traced sizes fail the check of {}", what);
  }
  return values;
}

}  // namespace

std::vector<std::optional<Value>> lower(Graph& graph, const Call& call) {
  const auto entry = table().entries().find(call.name);
  support_only(entry != table().entries().end(), "{} has no lowering", call.name);
  try {
    return lower(graph, call, entry->second);
  } catch (const Error& error) {
    // What the primitives find invalid is for PyTorch to run, or to refuse in its own words.
    if (error.kind() != ErrorKind::Invalid) throw;
    throw Error(ErrorKind::Unsupported, error.what());
  }
}

std::vector<std::string> supported_operations() {
  std::vector<std::string> names;
  for (const auto& [name, lowering] : table().entries()) names.push_back(name);
  return names;
}

}  // namespace vitrify::aten

#include "cpu/select/algorithms.h"

#include <utility>

#include "cpu/select/attention.h"
#include "cpu/select/convolution.h"
#include "cpu/select/matmul.h"
#include "graph/analysis.h"
#include "passes/expand_encodings.h"
#include "passes/select.h"

namespace vitrify::cpu {
namespace {

/// A reduction with fewer results than this cannot keep a large processor busy.
constexpr int64_t enough_results = 64;
/// The least that a partial result should stand for, so that the second step costs nothing.
constexpr int64_t least_part = 1024;

}  // namespace

Graph choose_algorithms(const Graph& graph, const Target& target,
                        std::optional<int64_t> extra_weight_bytes, const ConvolutionTimer& timer,
                        bool quantizes_attention) {
  const auto forms = choose_winograd(graph, target, extra_weight_bytes, timer);
  const PerValue<Uses> uses = find_uses(graph);
  const PerValue<bool> frozen = find_frozen(graph);
  const auto select = [&](Graph& out, Value old, const Values& operands) -> std::optional<Value> {
    const Node& node = graph[old];
    if (const auto* reduce = node.as<op::Reduce>()) {
      return passes::reduce_in_parts(out, *reduce, operands[0], enough_results, enough_results,
                                     least_part);
    }
    if (const auto* attention = node.as<op::Attention>()) {
      return attend(out, target, *attention, operands, quantizes_attention);
    }
    if (const auto* convolution = node.as<op::Convolution>()) {
      return convolve(out, target, *convolution, operands[0], operands[1], forms[old]);
    }
    if (chooses_weights(graph, frozen, old))
      return multiply_by_chosen(out, target, operands[0], operands[1]);
    if (is_used_once(graph, frozen, old)) return multiply_in_place(out, operands[0], operands[1]);
    return is_thin_addend(graph, uses, old) ? multiply_term_by_term(out, operands[0], operands[1])
                                            : multiply(out, target, operands[0], operands[1]);
  };
  return passes::expand_encodings(passes::select_algorithms(graph, select));
}

}  // namespace vitrify::cpu

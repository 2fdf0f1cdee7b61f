#include "cpu/select/winograd_choice.h"

#include <algorithm>
#include <map>

#include "base/checked.h"
#include "cpu/select/winograd.h"
#include "graph/analysis.h"
#include "graph/views.h"

namespace vitrify::cpu {
namespace {

constexpr int64_t least_default_budget = int64_t{1} << 30;
// Costs are in vector multiply-adds of one core.
/// Streaming one byte of weights from memory.
constexpr double byte_cost = 0.4;
/// Transforming one vector at one position, in or out.
constexpr double transform_cost = 8;
/// Transforming one vector of weights at one position, and passing the sums from chunk to chunk.
constexpr double weight_transform_cost = 8;
/// A kernel that keeps the taps has only a task for each panel. Smaller layers have too few of
/// those, and save too little memory.
constexpr int64_t least_kept_taps_bytes = 6 << 20;
/// A smaller gain is within the model's error, and not worth the memory and the rounding.
constexpr double least_gain = 0.15;

struct Option {
  Value convolution;
  WinogradVariant variant;
  double cost;
  double saving;
  int64_t extra_bytes;
};

bool is_eligible(const Graph& graph, const Node& node, const PerValue<bool>& frozen) {
  const auto* convolution = node.as<op::Convolution>();
  if (convolution == nullptr || node.type.dtype != DType::F32) return false;
  const Value weights = node.operands[1];
  const Shape filter = graph.shape(weights);
  const Integers ones{1, 1};
  return frozen[weights] && convolution->groups == 1 && convolution->strides == ones &&
         convolution->dilations == ones && filter[2] == 3 && filter[3] == 3 &&
         product(filter) != 0 && product(node.type.shape) != 0;
}

/// Whether the input is a view that shows each pixel twice in both directions, as nearest
/// upsampling does, and is padded so that each patch starts on the second of a pair.
bool has_doubled_input(const Graph& graph, const Node& node) {
  const auto& convolution = std::get<op::Convolution>(node.operation);
  if (convolution.before != Integers{1, 1} || convolution.after != Integers{1, 1}) return false;
  const Shape shape = graph.shape(node.operands[0]);
  const auto source = [&](int axis, int copy) {
    Shape index = generic_index(shape);
    index[axis] = Extent::variable(axis, floor_div(shape[axis], 2)) * 2 + copy;
    for (Value value = node.operands[0]; is_view(graph[value]); value = graph[value].operands[0]) {
      index = source_index(graph, graph[value], index);
    }
    return index;
  };
  return std::ranges::all_of(Axes{2, 3}, [&](int axis) {
    return divide_exactly(shape[axis], 2) && source(axis, 0) == source(axis, 1);
  });
}

/// The bytes of an element, as it is stored.
int64_t stored_bytes(const Graph& graph, Value value) {
  const Node& node = graph[without_views(graph, value)];
  return size_in_bytes(is_stored_narrow(graph, value) ? graph.dtype(node.operands[0])
                                                      : node.type.dtype);
}

/// How many times as fast as in float32 a direct convolution multiplies.
double dot_speed(const Graph& graph, const Target& target, const Values& operands) {
  const int64_t bytes =
      std::max(stored_bytes(graph, operands[0]), stored_bytes(graph, operands[1]));
  const auto best = bytes > 2 ? std::nullopt : target.fastest(bytes == 1 ? DType::I8 : DType::BF16);
  return best ? best->speed : 1;
}

/// Arithmetic and streaming overlap, though never wholly.
double overlapped(double arithmetic, double streaming) {
  return std::max(arithmetic, streaming) + std::min(arithmetic, streaming) / 4;
}

void add_options(const Graph& graph, const Target& target, Value value,
                 const ConvolutionTimer& timer, std::vector<Option>& options) {
  const Shape result = graph.shape(value);
  const auto size = [&](int axis) { return graph.estimate(result[axis]); };
  const int64_t lanes = target.loop_lanes();
  const int64_t channels = graph.estimate(graph.shape(graph[value].operands[1])[1]);
  const int64_t filters = checked::round_up(size(1), lanes);
  const int64_t packed = checked::round_up(size(1), target.panel_width(DType::F32));
  const auto bytes = [&](int64_t taps) { return taps * channels * packed * 4; };
  const int64_t direct_bytes = bytes(9) / 4 * stored_bytes(graph, graph[value].operands[1]);
  // Of what is stored narrow, only 16-bit floats stay so.
  const int64_t taps_bytes = direct_bytes == bytes(9) / 2 ? direct_bytes : bytes(9);
  const auto product_cost = [&](int64_t rows, int64_t taps, int64_t streamed, double speed = 1) {
    const int64_t multiply_adds = rows * taps * channels * (filters / lanes);
    return overlapped(static_cast<double>(multiply_adds) / speed,
                      byte_cost * static_cast<double>(streamed));
  };

  std::vector<WinogradVariant> variants;
  std::vector<double> costs{product_cost(size(0) * size(2) * size(3), 9, direct_bytes,
                                         dot_speed(graph, target, graph[value].operands))};
  for (int number = 0; number < std::ssize(winograd_forms()); ++number) {
    const WinogradForm& form = winograd_form(number);
    if (form.doubles() && !has_doubled_input(graph, graph[value])) continue;
    const int64_t patches =
        size(0) * checked::ceil_div(size(2), form.patch) * checked::ceil_div(size(3), form.patch);
    const int64_t vectors =
        patches * form.positions() * (checked::ceil_div(channels, lanes) + filters / lanes);
    const double transforms = transform_cost * static_cast<double>(vectors);
    variants.push_back({number});
    costs.push_back(product_cost(patches, form.positions(), bytes(form.positions())) + transforms);
    if (bytes(9) < least_kept_taps_bytes || patches > tiles_per_transform * target.isa.tile_rows)
      continue;
    const int64_t weight_vectors = form.positions() * channels * (filters / lanes);
    variants.push_back({number, /*keeps_taps=*/true});
    costs.push_back(product_cost(patches, form.positions(), taps_bytes) + transforms +
                    weight_transform_cost * static_cast<double>(weight_vectors));
  }
  if (timer) costs = timer(graph, value, variants);
  for (size_t i = 0; i < variants.size(); ++i) {
    const double saving = costs[0] - costs.at(i + 1);
    if (saving <= costs[0] * least_gain) continue;
    const int64_t own =
        variants[i].keeps_taps ? taps_bytes : bytes(winograd_form(variants[i].form).positions());
    options.push_back({value, variants[i], costs[i + 1], saving, own - direct_bytes});
  }
}

int64_t default_budget(const Graph& graph) {
  int64_t bytes = 0;
  for (const Input& input : graph.inputs()) {
    const Type& type = graph[input.value].type;
    if (input.is_weight) bytes += graph.estimate(product(type.shape)) * size_in_bytes(type.dtype);
  }
  return std::max(bytes, least_default_budget);
}

}  // namespace

PerValue<std::optional<WinogradVariant>> choose_winograd(const Graph& graph, const Target& target,
                                                         std::optional<int64_t> extra_bytes,
                                                         const ConvolutionTimer& timer) {
  if (extra_bytes == 0) return PerValue<std::optional<WinogradVariant>>(graph);
  const PerValue<bool> frozen = find_frozen(graph);
  std::vector<Option> options;
  for (const Value value : graph.values()) {
    if (is_eligible(graph, graph[value], frozen)) add_options(graph, target, value, timer, options);
  }
  std::ranges::stable_sort(options, std::greater(), [](const Option& option) {
    return option.saving / static_cast<double>(option.extra_bytes + 1);
  });

  // A later option for the same layer replaces an earlier one, if it is worth the difference.
  int64_t budget = extra_bytes.value_or(default_budget(graph));
  std::map<Value, Option> taken;
  for (const Option& option : options) {
    const auto earlier = taken.find(option.convolution);
    const bool is_first = earlier == taken.end();
    const int64_t growth = option.extra_bytes - (is_first ? 0 : earlier->second.extra_bytes);
    if (growth > budget || (!is_first && option.cost > earlier->second.cost * (1 - least_gain))) {
      continue;
    }
    budget -= growth;
    taken[option.convolution] = option;
  }
  PerValue<std::optional<WinogradVariant>> forms(graph);
  for (const auto& [convolution, option] : taken) forms[convolution] = option.variant;
  return forms;
}

}  // namespace vitrify::cpu

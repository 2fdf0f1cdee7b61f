#include "deploy/encoding.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "compiler/compile.h"
#include "cpu/device/device.h"
#include "cpu/device/memory.h"
#include "graph/analysis.h"
#include "graph/print.h"
#include "graph/regions.h"
#include "graph/rewrite.h"
#include "graph/views.h"
#include "passes/bit_planes.h"
#include "passes/regions.h"

namespace vitrify::deploy {
namespace {

constexpr int all_bits = 64;
constexpr int place_bits = 2;

/// The values that the graph, or a region within it, reads as parts of a compressed tensor, each
/// with the number of its bits that count.
std::map<Value, int> find_codes(const Graph& graph) {
  std::map<Value, int> codes;
  const auto note = [&](Value operand, int bits) {
    int& known = codes[without_views(graph, operand)];
    known = std::max(known, bits);
  };
  for (const Value value : graph.values()) {
    const Node& node = graph[value];
    if (const auto* decode = node.as<op::Decode>()) {
      note(node.operands[0], info(decode->format).bits);
    } else if (node.is<op::Spread>()) {
      note(node.operands[0], all_bits);
      note(node.operands[1], place_bits);
    }
    for (const Region& region : regions_of(node)) {
      const size_t first = node.operands.size() - region->inputs().size();
      for (const auto& [inner, bits] : find_codes(*region)) {
        const auto* input = (*region)[inner].as<op::Input>();
        if (input != nullptr) note(node.operands[first + input->position], bits);
      }
    }
  }
  return codes;
}

/// Hoists the work on those weights from which codes are computed, as far as the decoding.
passes::Hoisted hoist_encoding(const Graph& source, bool is_region) {
  const auto within_region = [](const Graph& region) { return hoist_encoding(region, true); };
  const Graph graph = passes::has_regions(source)
                          ? passes::optimize_regions(source, /*freeze=*/true, within_region)
                          : source;
  PerValue<bool> chosen = passes::find_preparable(graph, is_region);
  const auto decodes = [&](Value value) { return graph[value].is<op::Decode, op::Spread>(); };
  Values computed;
  for (const auto& [value, bits] : find_codes(graph)) {
    if (chosen[value] && !decodes(value)) computed.push_back(value);
  }
  PerValue<bool> is_affected(graph);
  for (const Value value : ancestors(graph, computed)) {
    is_affected[value] = graph[value].is<op::Input>();
  }
  for (const Value value : graph.values()) {
    for (const Value operand : graph[value].operands) {
      if (is_affected[operand]) is_affected[value] = true;
    }
    chosen[value] = chosen[value] && is_affected[value] && !decodes(value);
  }
  return passes::hoist(graph, chosen);
}

Graph with_packed_result(const Graph& transform, int bits) {
  Graph packed;
  std::map<Value, Value> inputs;
  for (const Input& input : transform.inputs()) {
    inputs[input.value] = packed.add_input(transform[input.value].type, input.strides);
  }
  const Value codes = copy_nodes(packed, transform, output_values(transform), inputs).front();
  packed.add_output(passes::pack_planes(packed, codes, bits), {1});
  return packed;
}

/// Such as "fc.weight:0", after the largest source.
std::string name_result(const Graph& transform, const std::vector<std::string>& sources,
                        std::set<std::string>& taken) {
  const auto size = [&](const Input& in) {
    return transform.estimate(product(transform.shape(in.value)));
  };
  const auto largest =
      std::ranges::max_element(transform.inputs(), {}, size) - transform.inputs().begin();
  for (int number = 0;; ++number) {
    std::string name = fmt::format("{}:{}", sources[largest], number);
    if (taken.insert(name).second) return name;
  }
}

}  // namespace

void split_off_encoders(file::Archive& archive) {
  file::Entry& entry = archive.entries.at(0);
  const auto [rest, transforms] = hoist_encoding(entry.graph, /*is_region=*/false);
  if (transforms.empty()) return;
  const std::map<Value, int> codes = find_codes(rest);
  std::set<std::string> taken(entry.inputs.begin(), entry.inputs.end());
  std::map<std::string, size_t> encoder_of;

  Graph graph = rest.with_same_sizes();
  std::map<Value, Value> inputs;
  for (const Input& input : std::span(rest.inputs()).first(entry.inputs.size())) {
    inputs[input.value] = graph.add_input(rest[input.value].type, input.strides, input.is_weight);
  }
  for (const passes::WeightTransform& transform : transforms) {
    const Value old = rest.inputs()[entry.inputs.size()].value;
    const int bits = codes.contains(old) ? codes.at(old) : all_bits;
    const bool is_packed = bits < 8 && rest.dtype(old) == DType::U8;
    const Graph encoder = is_packed ? with_packed_result(transform.graph, bits) : transform.graph;
    const Type& type = encoder[encoder.outputs().front().value].type;
    const Value stored = graph.add_input(type, row_major_strides(type.shape), /*is_weight=*/true);
    inputs[old] = is_packed ? passes::unpack_planes(graph, stored, bits, rest.shape(old)) : stored;

    file::Encoder::Use use;
    for (const int source : transform.sources) use.sources.push_back(entry.inputs[source]);
    use.result = entry.inputs.emplace_back(name_result(encoder, use.sources, taken));
    const auto [known, is_new] = encoder_of.emplace(to_string(encoder), archive.encoders.size());
    if (is_new) archive.encoders.push_back({encoder, {}});
    archive.encoders[known->second].uses.push_back(std::move(use));
  }
  entry.graph = with_copy_of(std::move(graph), rest, inputs);
}

Arrays encode(const std::vector<file::Encoder>& encoders, const Arrays& changed,
              const Arrays& stored, int threads) {
  const auto is_changed = [&](const std::string& name) { return changed.contains(name); };
  const CompileOptions options{.freeze = false, .most_threads = threads};
  Arrays results;
  for (const auto& [graph, uses] : encoders) {
    std::shared_ptr<const runtime::Program> program;
    const Type& type = graph[graph.outputs().front().value].type;
    const Integers shape = file::evaluate(type.shape, {});
    for (const auto& [sources, result] : uses) {
      const auto cause = std::ranges::find_if(sources, is_changed);
      if (cause == sources.end()) continue;
      std::vector<runtime::Argument> inputs;
      for (const std::string& source : sources) {
        require(is_changed(source) || stored.contains(source),
                "'{}' is encoded together with '{}', which must be given too", *cause, source);
        inputs.push_back({(is_changed(source) ? changed : stored).at(source).bytes.data()});
      }
      if (!program) program = compile(graph, cpu::host_target(), options).program;
      cpu::Device device(threads);
      const auto write = [&](void* data) { program->run(device, {{}, inputs, {&data, 1}}); };
      results[result] = {type.dtype, shape,
                         file::Bytes::fill(file::count_bytes(type.dtype, shape), write)};
    }
  }
  // Encoding a large weight can take far more than any call will.
  cpu::free_working_memory();
  return results;
}

}  // namespace vitrify::deploy

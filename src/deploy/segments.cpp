#include "deploy/segments.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "graph/analysis.h"
#include "graph/rewrite.h"
#include "graph/views.h"

namespace vitrify::deploy {
namespace {

/// The first segment in which something can be known, given that for each symbol.
class Earliest {
 public:
  explicit Earliest(const std::vector<int>& symbols) : symbols_(symbols) {}

  int operator()(const Extent& extent) const {
    int latest = 0;
    extent.for_each_atom([&](const Atom& atom) {
      if (atom.kind == Atom::Kind::Symbol) latest = std::max(latest, symbols_[atom.id]);
    });
    return latest;
  }
  int operator()(const Shape& shape) const {
    int latest = 0;
    for (const Extent& size : shape) latest = std::max(latest, (*this)(size));
    return latest;
  }
  /// Its operands aside.
  int operator()(const Node& node) const {
    const auto latest = [&](const auto&... each) { return std::max({0, (*this)(each)...}); };
    const auto of_attributes = [&](const auto& held) {
      return std::apply(latest, held.attributes());
    };
    return std::max((*this)(node.type.shape), std::visit(of_attributes, node.operation));
  }
  int operator()(const Region& region) const {
    int latest = 0;
    for (const Value value : region->values()) latest = std::max(latest, (*this)((*region)[value]));
    return latest;
  }
  int operator()(const auto& /*attribute*/) const { return 0; }

 private:
  const std::vector<int>& symbols_;
};

class Cutter {
 public:
  explicit Cutter(const file::Entry& entry)
      : entry_(entry),
        graph_(entry.graph),
        frozen_(find_frozen(graph_)),
        symbols_(graph_.symbols().size()),
        values_(graph_),
        next_slot_(static_cast<int>(entry.inputs.size() + entry.outputs.size())) {
    for (const Output& output : graph_.outputs()) {
      if (!output.overwrites) sizes_.push_back(output.value);
    }
    sizes_.erase(sizes_.begin(), sizes_.begin() + std::ssize(entry.outputs));
    for (size_t round = 0; advance(); ++round) {
      require(round < sizes_.size(), "a size that is measured depends on itself");
    }
    for (const Input& input : graph_.inputs()) {
      require(values_[input.value] == 0, "the shape of an input depends on data");
    }
  }

  /// Last first, so that each knows what the later ones read.
  std::vector<Segment> run() && {
    const int last = std::ranges::max(symbols_);
    std::vector<Segment> segments(last + 1);
    for (int number = last; number >= 0; --number) segments[number] = cut(number, number == last);
    return segments;
  }

 private:
  /// Says whether a symbol has moved to a later segment.
  bool advance() {
    for (const Value value : graph_.values()) {
      values_[value] = Earliest(symbols_)(graph_[value]);
      for (const Value operand : graph_[value].operands) {
        values_[value] = std::max(values_[value], values_[operand]);
      }
    }
    const std::vector<int> before = symbols_;
    for (size_t i = 0; i < sizes_.size(); ++i)
      symbols_[entry_.measured[i]] = values_[sizes_[i]] + 1;
    return symbols_ != before;
  }

  /// Views and work on weights are cheaper to repeat than to pass on.
  bool is_given(Value value, int number) const {
    const Node& node = graph_[value];
    return node.is<op::Input>() || (values_[value] < number && !frozen_[value] && does_work(node));
  }

  Segment cut(int number, bool is_last) {
    Segment segment;
    std::vector<Output> outputs;
    const auto give = [&](Value value, int slot) {
      outputs.push_back({value, row_major_strides(graph_.shape(value))});
      segment.outputs.push_back(slot);
    };
    for (const auto& [value, slot] : passed_) {
      if (values_[value] == number) give(value, slot);
    }
    for (size_t i = 0; i < sizes_.size(); ++i) {
      if (values_[sizes_[i]] != number) continue;
      segment.measures.push_back({entry_.measured[i], next_slot_});
      give(sizes_[i], next_slot_++);
    }
    for (size_t named = 0; const Output& output : graph_.outputs()) {
      if (is_last && output.overwrites) {
        outputs.push_back(output);
        segment.outputs.push_back(*output.overwrites);
      } else if (is_last && named < entry_.outputs.size()) {
        give(output.value, static_cast<int>(entry_.inputs.size() + named++));
      }
    }
    copy_into(segment, number, outputs);
    return segment;
  }

  void copy_into(Segment& segment, int number, const std::vector<Output>& outputs) {
    Graph& graph = segment.graph;
    for (const Symbol& symbol : graph_.symbols()) graph.add_symbol(symbol);
    for (const auto& [slack, what] : graph_.checks()) {
      if (Earliest(symbols_)(slack) <= number) graph.require_less_equal(0, slack, what);
    }
    std::map<Value, Value> copies;
    for (const Input& input : graph_.inputs()) {
      segment.inputs.push_back(static_cast<int>(copies.size()));
      copies[input.value] =
          graph.add_input(graph_[input.value].type, input.strides, input.is_weight);
    }
    Values roots;
    for (const Output& output : outputs) roots.push_back(output.value);
    const auto is_leaf = [&](Value value) { return is_given(value, number); };
    for (const Value value : ancestors(graph_, roots, is_leaf)) {
      if (!is_leaf(value) || copies.contains(value)) continue;
      const auto [passed, is_new] = passed_.emplace(value, next_slot_);
      next_slot_ += is_new ? 1 : 0;
      segment.inputs.push_back(passed->second);
      copies[value] = graph.add_input(graph_[value].type, row_major_strides(graph_.shape(value)));
    }
    for (size_t i = 0; const Value result : copy_nodes(graph, graph_, roots, copies)) {
      copy_output(graph, outputs[i++], result);
    }
  }

  const file::Entry& entry_;
  const Graph& graph_;
  PerValue<bool> frozen_;
  Values sizes_;  ///< That which measures each of the entry's `measured`.
  // The first segment that knows each.
  std::vector<int> symbols_;
  PerValue<int> values_;
  std::map<Value, int> passed_;  ///< With their slots.
  int next_slot_;
};

}  // namespace

std::vector<Segment> cut_into_segments(const file::Entry& entry) {
  if (!entry.measured.empty()) return Cutter(entry).run();
  Segment whole{entry.graph, std::vector<int>(entry.inputs.size())};
  std::iota(whole.inputs.begin(), whole.inputs.end(), 0);
  for (auto next = static_cast<int>(entry.inputs.size());
       const Output& output : entry.graph.outputs()) {
    whole.outputs.push_back(output.overwrites ? *output.overwrites : next++);
  }
  return {std::move(whole)};
}

bool depends_on_any(const Extent& extent, std::span<const int> symbols) {
  bool found = false;
  extent.for_each_atom([&](const Atom& atom) {
    found = found || (atom.kind == Atom::Kind::Symbol && std::ranges::count(symbols, atom.id) > 0);
  });
  return found;
}

}  // namespace vitrify::deploy

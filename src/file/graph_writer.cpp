#include "file/graph_writer.h"

#include <algorithm>
#include <cmath>

#include "file/limits.h"
#include "file/operations.h"

namespace vitrify::file {
namespace {

class Writer {
 public:
  explicit Writer(std::span<const std::string> symbols) : symbols_(symbols) {}

  Json write(const Graph& graph) const {
    // A file numbers the inputs first.
    PerValue<size_t> numbers(graph);
    Json inputs = Json::array();
    for (const Input& input : graph.inputs()) {
      const Type& type = graph[input.value].type;
      require_row_major(type.shape, input.strides);
      numbers[input.value] = inputs.size();
      inputs.push_back({{"dtype", write(type.dtype)}, {"shape", write(type.shape)}});
    }
    Json nodes = Json::array();
    for (const Value value : graph.values()) {
      if (graph[value].is<op::Input>()) continue;
      Json node = write(graph[value].operation);
      Json& operands = node["operands"] = Json::array();
      for (const Value operand : graph[value].operands) operands.push_back(numbers[operand]);
      numbers[value] = inputs.size() + nodes.size();
      nodes.push_back(std::move(node));
    }
    Json outputs = Json::array();
    for (const Output& output : graph.outputs()) {
      if (!output.overwrites) require_row_major(graph.shape(output.value), output.strides);
      outputs.push_back(
          {{"value", numbers[output.value]}, {"overwrites", write(output.overwrites)}});
    }
    return {{"inputs", std::move(inputs)},
            {"nodes", std::move(nodes)},
            {"outputs", std::move(outputs)}};
  }

  Json write(const Extent& extent) const {
    std::vector<Json> terms;
    for (const Term& term : extent.terms()) {
      std::vector<Json> factors;
      if (term.coefficient != 1) factors.emplace_back(term.coefficient);
      for (const AtomPointer& atom : term.factors) factors.push_back(write(*atom));
      terms.push_back(apply("mul", std::move(factors)));
    }
    if (extent.constant_term() != 0 || terms.empty()) terms.emplace_back(extent.constant_term());
    return apply("add", std::move(terms));
  }

 private:
  static void require_row_major(const Shape& shape, const Shape& strides) {
    const Shape expected = row_major_strides(shape);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      require(shape[axis] == 1 || strides[axis] == expected[axis],
              "a saved program's tensors are row-major, but one of shape {} has the strides {}",
              to_string(shape), to_string(strides));
    }
  }

  static Json apply(const char* function, std::vector<Json> operands) {
    if (operands.size() == 1) return std::move(operands.front());
    operands.insert(operands.begin(), function);
    return operands;
  }

  Json write(const Atom& atom) const {
    if (atom.kind == Atom::Kind::Symbol) return symbols_[atom.id];
    expect(atom.kind != Atom::Kind::Variable, "a graph holds no variable");
    const bool divides = atom.kind == Atom::Kind::FloorDiv;
    return apply(divides                        ? "floor_div"
                 : atom.kind == Atom::Kind::Max ? "max"
                                                : "min",
                 {write(atom.left), write(atom.right)});
  }

  Json write(Operation operation) const {
    static const std::vector<Operation> saved = saved_operations();
    require(std::ranges::count(saved, operation.index(), &Operation::index) > 0,
            "{} cannot be saved", name(operation));
    Json node{{"op", saved_name(operation)}};
    const auto field = [&](const char* key, const auto& value) { node[key] = this->write(value); };
    std::visit(Fields(field), operation);
    return node;
  }

  static Json write(const Scalar& scalar) {
    const double real = scalar.as_real();
    Json value = is_float(scalar.dtype()) ? Json(real) : Json(scalar.as_integer());
    if (!std::isfinite(real)) value = std::isnan(real) ? "nan" : real > 0 ? "inf" : "-inf";
    return {{"dtype", name(scalar.dtype())}, {"value", std::move(value)}};
  }

  template <typename T>
  Json write(const std::vector<T>& items) const {
    Json list = Json::array();
    for (const T& item : items) list.push_back(write(item));
    return list;
  }

  template <typename T>
  Json write(const std::optional<T>& item) const {
    return item ? write(*item) : Json();
  }

  Json write(const Region& region) const { return write(*region); }
  static Json write(std::integral auto number) { return number; }
  static Json write(DType dtype) { return name(dtype); }
  static Json write(ElementOp function) { return info(function).name; }
  static Json write(Format format) { return info(format).name; }
  static Json write(op::Sort::Order order) { return sort_orders.at(static_cast<size_t>(order)); }

  std::span<const std::string> symbols_;
};

}  // namespace

Json write_graph(const Graph& graph, std::span<const std::string> symbols) {
  return Writer(symbols).write(graph);
}

Json write_checks(const Graph& graph, std::span<const std::string> symbols) {
  Json checks = Json::array();
  for (const auto& [slack, what] : graph.checks()) {
    if (what == limits::size_check) continue;
    checks.push_back({{"not_negative", Writer(symbols).write(slack)}, {"for", what}});
  }
  return checks;
}

}  // namespace vitrify::file

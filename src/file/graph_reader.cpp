#include "file/graph_reader.h"

#include <algorithm>
#include <limits>
#include <set>

#include "file/limits.h"
#include "file/operations.h"
#include "graph/rewrite.h"
#include "graph/views.h"

namespace vitrify::file {
namespace {

template <typename Rows, typename Name = std::identity>
auto find_named(const Json& json, const Rows& rows, std::string_view kind, Name name_of = {}) {
  const auto row = std::ranges::find(rows, std::string_view(as_text(json)), name_of);
  if (row == rows.end()) {
    fail(ErrorKind::BadFile, "there is no {} {}", kind, in_quotes(as_text(json)));
  }
  return row;
}

Scalar read_scalar(const Json& json) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  const DType dtype = as_dtype(member(json, "dtype"));
  const Json& value = member(json, "value");
  if (!is_float(dtype)) return Scalar::integer(dtype, as_integer(value));
  if (value.is_number()) return Scalar::real(dtype, value.get<double>());
  if (value == "nan") return Scalar::real(dtype, std::numeric_limits<double>::quiet_NaN());
  require_of_file(value == "inf" || value == "-inf", "a scalar is not a number");
  return Scalar::real(dtype, value == "inf" ? infinity : -infinity);
}

/// What a graph shares with the regions within it.
struct Context {
  const SymbolTable& symbols;
  Graph sizes;  ///< It has the symbols alone.
  size_t& values;
};

/// Reads one graph.
class Reader {
 public:
  Reader(const Context& context, Graph graph, int depth)
      : context_(context), graph_(std::move(graph)), depth_(depth) {
    require_of_file(depth <= limits::region_depth,
                    "branches and loops are nested past the limit of {}", limits::region_depth);
  }

  Graph read(const Json& json, const std::function<bool(size_t)>& is_weight) && {
    const Json::array_t& inputs = as_list(member(json, "inputs"));
    const Json::array_t& nodes = as_list(member(json, "nodes"));
    context_.values += inputs.size() + nodes.size();
    require_of_file(context_.values <= limits::values, "it is past the limit of {} values",
                    limits::values);
    const auto place = [&] { return fmt::format("value {}", values_.size()); };
    for (const Json& input : inputs) {
      const bool is_held = is_weight && is_weight(values_.size());
      values_.push_back(within(place, [&] { return read_input(input, is_held); }));
    }
    for (const Json& node : nodes)
      values_.push_back(within(place, [&] { return read_node(node); }));
    for (const Json& output : as_list(member(json, "outputs"), limits::values)) read_output(output);
    // The planner counts on the typical sizes being possible.
    for (const auto& [slack, what] : graph_.checks()) {
      if (graph_.estimate(slack) >= 0) continue;
      fail(ErrorKind::BadFile, "its optimal sizes do not suit {}", in_quotes(what));
    }
    return std::move(graph_);
  }

 private:
  Value read_input(const Json& json, bool is_weight) {
    Type type{as_dtype(member(json, "dtype")), {}};
    read(member(json, "shape"), type.shape);
    limit_shape(type.shape, graph_);
    const Shape strides = row_major_strides(type.shape);
    return graph_.add_input(std::move(type), strides, is_weight);
  }

  Value read_node(const Json& json) {
    static const std::vector<Operation> saved = saved_operations();
    Operation operation = *find_named(member(json, "op"), saved, "operation", saved_name);
    const auto field = [&](const char* key, auto& value) { this->read(member(json, key), value); };
    std::visit(Fields(field), operation);
    // Its rule multiplies the sizes out, so they are limited first.
    if (const auto* reshape = std::get_if<op::Reshape>(&operation)) {
      limit_shape(reshape->shape, graph_);
    }
    Values operands;
    for (const Json& operand : as_list(member(json, "operands"), limits::values)) {
      operands.push_back(value_at(operand));
    }
    const Value value = graph_.add(std::move(operation), std::move(operands));
    if (const Shape& shape = graph_[value].type.shape; limited_.insert(shape).second) {
      limit_shape(shape, graph_);
    }
    limit_run(value);
    return value;
  }

  void limit_run(Value value) {
    const Node& node = graph_[value];
    if (!is_view(node) && !node.is(ElementOp::Cast) && !node.is<op::Spread>()) return;
    runs_[value] = runs_[node.operands[0]] + 1;
    require_of_file(runs_[value] <= limits::run, "a run of views and casts is past the limit of {}",
                    limits::run);
  }

  void read_output(const Json& json) {
    const Value value = value_at(member(json, "value"));
    std::optional<int> overwrites;
    read(member(json, "overwrites"), overwrites);
    copy_output(graph_, {value, row_major_strides(graph_.shape(value)), overwrites}, value);
  }

  Value value_at(const Json& json) const {
    const int64_t number = as_integer(json);
    require_of_file(number >= 0 && number < std::ssize(values_), "value {} is not yet defined",
                    number);
    return values_[number];
  }

  template <typename T>
  void read(const Json& json, std::vector<T>& items) {
    for (const Json& item : as_list(json, limits::rank)) read(item, items.emplace_back());
  }

  template <typename T>
  void read(const Json& json, std::optional<T>& item) {
    if (!json.is_null()) read(json, item.emplace());
  }

  void read(const Json& json, Region& region) {
    region = std::make_shared<Graph>(Reader(context_, context_.sizes, depth_ + 1).read(json, {}));
  }

  void read(const Json& json, Extent& extent) {
    extent = read_extent(json, context_.symbols, graph_);
  }

  static void read(const Json& json, std::signed_integral auto& number) {
    number = as_integer(json, -limits::attribute, limits::attribute);
  }

  static void read(const Json& json, bool& flag) { flag = as_bool(json); }
  static void read(const Json& json, DType& dtype) { dtype = as_dtype(json); }
  static void read(const Json& json, Scalar& scalar) { scalar = read_scalar(json); }

  static void read(const Json& json, ElementOp& function) {
    function = find_named(json, element_ops(), "function", &ElementOpInfo::name)->op;
  }

  static void read(const Json& json, Format& format) {
    format = find_named(json, formats(), "format", &FormatInfo::name)->format;
  }

  static void read(const Json& json, op::Sort::Order& order) {
    order =
        static_cast<op::Sort::Order>(find_named(json, sort_orders, "order") - sort_orders.data());
  }

  const Context& context_;
  Graph graph_;
  int depth_;
  Values values_;  ///< By their numbers in the file.
  std::set<Shape> limited_;
  std::map<Value, int> runs_;
};

}  // namespace

Graph GraphReader::read(const Json& json, Graph graph, const SymbolTable& symbols,
                        const std::function<bool(size_t)>& is_weight) {
  Context context{symbols, {}, values_};
  for (const Symbol& symbol : graph.symbols()) context.sizes.add_symbol(symbol);
  return Reader(context, std::move(graph), 0).read(json, is_weight);
}

}  // namespace vitrify::file

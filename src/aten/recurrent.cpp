// Recurrent layers, as python/vitrify/lowering/recurrent.py keeps them whole through capture.
//
// A layer is one loop over time, which steps both of its directions at once. What does not depend
// on the state, the inputs' share of every step's gates, is one matmul ahead of the loop.

#include "aten/indexing.h"
#include "aten/table.h"
#include "graph/regions.h"

namespace vitrify::aten {
namespace {

using std::optional;

enum class Cell : uint8_t { Lstm, Gru, Tanh, Relu };

/// The weights of one layer. The first axis of each is the direction.
struct Layer {
  Tensor input;
  Tensor hidden;
  optional<Tensor> input_bias;
  optional<Tensor> hidden_bias;
  optional<Tensor> projection;
};

/// `weights` holds those of each direction in turn, in the order of `Layer`.
Layer stack_directions(std::span<const Tensor> weights, int directions, bool has_biases) {
  const size_t each = weights.size() / directions;
  const auto stacked = [&](size_t position) {
    Tensors parts;
    for (size_t i = position; i < weights.size(); i += each)
      parts.push_back(weights[i].unsqueeze(0));
    return concat(parts, 0);
  };
  const size_t unprojected = has_biases ? 4 : 2;
  require(each == unprojected || each == unprojected + 1, "a layer has {} weights", each);
  Layer layer{stacked(0), stacked(1)};
  if (has_biases) {
    layer.input_bias = stacked(2).widen();
    layer.hidden_bias = stacked(3).widen();
  }
  if (each > unprojected) layer.projection = stacked(unprojected);
  return layer;
}

Tensor times_transposed(const Tensor& x, const Tensor& weights) {
  return x.apply(op::Matmul{}, {weights.transpose(-1, -2).widen()});
}

/// [time, batch, direction, gates]. Only a GRU needs its two biases apart.
Tensor input_gates(Cell cell, const Layer& layer, const Tensor& x) {
  const Extent width = layer.input.count({0, 1});
  Tensors operands{layer.input.reshape_axes(0, 2, {width}).transpose(0, 1).widen()};
  if (layer.input_bias && layer.hidden_bias) {
    const Tensor& bias = *layer.input_bias;
    operands.push_back((cell == Cell::Gru ? bias : bias + *layer.hidden_bias).flatten());
  }
  return x.reshape_axes(0, 2, {x.count({0, 1})})
      .apply(op::Matmul{}, operands)
      .reshape({x.size(0), x.size(1), layer.input.size(0), layer.input.size(1)});
}

/// The next state. All the tensors are [direction, batch, features].
Tensors step(Cell cell, const Layer& layer, const Tensor& from_input, const Tensors& state) {
  Tensor from_hidden = times_transposed(state[0], layer.hidden);
  const auto gate = [](const Tensor& gates, int position, int count) {
    const Extent width = floor_div(gates.size(2), count);
    return gates.slice(2, width * position, width);
  };
  if (cell == Cell::Gru) {
    if (layer.hidden_bias) from_hidden = from_hidden + layer.hidden_bias->unsqueeze(1);
    const Tensor reset = sigmoid(gate(from_input, 0, 3) + gate(from_hidden, 0, 3));
    const Tensor keep = sigmoid(gate(from_input, 1, 3) + gate(from_hidden, 1, 3));
    const Tensor candidate = tanh(gate(from_input, 2, 3) + reset * gate(from_hidden, 2, 3));
    return {(state[0] - candidate) * keep + candidate};
  }
  const Tensor gates = from_input + from_hidden;
  if (cell != Cell::Lstm) return {cell == Cell::Tanh ? tanh(gates) : maximum(gates, 0)};
  const Tensor memory =
      sigmoid(gate(gates, 1, 4)) * state[1] + sigmoid(gate(gates, 0, 4)) * tanh(gate(gates, 2, 4));
  const Tensor hidden = sigmoid(gate(gates, 3, 4)) * tanh(memory);
  return {layer.projection ? times_transposed(hidden, *layer.projection) : hidden, memory};
}

Values values_of(const Tensors& tensors) {
  Values values;
  for (const Tensor& tensor : tensors) values.push_back(tensor.value());
  return values;
}

/// The outputs, [time, batch, direction * features], and then the final state.
Tensors run_layer(Cell cell, const Layer& layer, const Tensor& x, const Tensors& state) {
  Graph& graph = x.graph();
  const Extent length = x.size(0);
  const Extent directions = layer.input.size(0);
  const Tensor gates = input_gates(cell, layer, x);
  const Tensor start = Operand(0).to(graph, DType::I64);
  const Shape history{length, x.size(1), directions, state[0].size(2)};
  Tensors initial{start < length, start, Operand(0).to(graph, x.dtype()).broadcast(history)};
  initial.insert(initial.end(), state.begin(), state.end());
  Tensors carried;
  for (const Tensor& first : initial) {
    carried.emplace_back(graph, build::parameter(graph, {first.dtype(), first.shape()}));
  }

  const Tensor done = carried[1];
  const Tensor is_forward = equal(iota(graph, directions), 0).along(0, 3);
  const Tensor time = directions == 1 ? done : where(is_forward, done, length - 1 - done);
  const Axes at_time{op::Gather::indexed, 1, 0, 2};
  const Tensors after =
      step(cell, layer, gates.gather(at_time, {time}, {directions, x.size(1), gates.size(3)}),
           {carried.begin() + 3, carried.end()});
  Tensors next{done + 1 < length, done + 1,
               scatter(carried[2], {at_time, {time}, after[0].shape()}, after[0])};
  next.insert(next.end(), after.begin(), after.end());

  Tensors outside{gates, layer.hidden};
  for (const optional<Tensor>& weight : {layer.hidden_bias, layer.projection}) {
    if (weight) outside.push_back(*weight);
  }
  const Values last = build::loop(graph, values_of(carried), values_of(initial), values_of(outside),
                                  values_of(next));
  Tensors results;
  for (const Value value : std::span(last).subspan(2)) results.emplace_back(graph, value);
  results[0] = results[0].reshape_axes(2, 2, {directions * history[3]});
  return results;
}

/// `x` is [time, batch, features], and each part of `state` [layer * direction, batch, features].
template <Cell cell>
Tensors recur(Wide x, const std::vector<Wide>& state, const Tensors& weights, bool has_biases,
              int64_t layers, bool bidirectional) {
  const int directions = bidirectional ? 2 : 1;
  require(x.rank() == 3 && state.size() == (cell == Cell::Lstm ? 2 : 1), "the ranks are wrong");
  require(layers > 0 && weights.size() % (layers * directions) == 0, "a weight is missing");
  x.graph().require_less_equal(1, x.size(0), "a sequence's length");
  const size_t each = weights.size() / layers;
  Tensor sequence = x;
  std::vector<Tensors> finals(state.size());
  for (int64_t i = 0; i < layers; ++i) {
    Tensors first;
    for (const Tensor& part : state) first.push_back(part.slice(0, i * directions, directions));
    const Layer layer =
        stack_directions(std::span(weights).subspan(i * each, each), directions, has_biases);
    const Tensors results = run_layer(cell, layer, sequence, first);
    sequence = results[0];
    for (size_t part = 0; part < state.size(); ++part) finals[part].push_back(results[part + 1]);
  }
  Tensors results{sequence};
  for (const Tensors& parts : finals) results.push_back(concat(parts, 0));
  return results;
}

}  // namespace

void add_recurrent(Table& table) {
  table.add("vitrify::lstm", recur<Cell::Lstm>);
  table.add("vitrify::gru", recur<Cell::Gru>);
  table.add("vitrify::rnn_tanh", recur<Cell::Tanh>);
  table.add("vitrify::rnn_relu", recur<Cell::Relu>);
}

}  // namespace vitrify::aten

#include "programs.h"

#include "../graph/sketch.h"
#include "../no_cache.h"
#include "file/archive.h"

namespace programs {
namespace {

using namespace vitrify;

template <typename T>
file::Array array(DType dtype, const Integers& shape, std::vector<T> elements) {
  return file::Array::copy({dtype, shape, {}, elements.data()});
}

std::string save(const file::Entry& entry, const std::map<std::string, file::Array>& tensors = {}) {
  std::string text;
  for (const file::Bytes& piece : file::write_archive({{entry}, tensors})) text += piece.text();
  return text;
}

}  // namespace

std::string linear() {
  Sketch graph;
  const Value x = graph.input({graph.symbol(4, 1, 64), 2});
  const Value weight = graph.weight({2, 3});
  const Value y = graph.plus(graph.matmul(x, weight), graph.weight({3}));
  graph.output(y);
  graph.output(graph.reshape(graph.sum(y, {0, 1}), {}));
  return save({.graph = graph,
               .symbols = {"batch"},
               .inputs = {"x", "weight", "bias"},
               .outputs = {"y", "total"}},
              {{"weight", array<float>(DType::F32, {2, 3}, {1, 2, 3, 4, 5, 6})},
               {"bias", array<float>(DType::F32, {3}, {10, 20, 30})}});
}

std::string counter() {
  Sketch graph;
  const Value step = graph.input({}, DType::I64);
  const Value total = graph.plus(step, graph.input({}, DType::I64));
  graph.output(total);
  graph.add_update(total, 1);
  return save({.graph = graph, .inputs = {"step", "count"}, .outputs = {"total"}},
              {{"count", array<int64_t>(DType::I64, {}, {100})}});
}

std::string divide_in_place() {
  Sketch graph;
  const Value a = graph.input({2}, DType::I64);
  graph.add_update(graph.map(ElementOp::Div, {a, graph.input({2}, DType::I64)}), 0);
  return save({.graph = graph, .inputs = {"a", "b"}});
}

std::string look_up() {
  Sketch graph;
  const Value index = graph.input({1}, DType::I64);
  graph.output(graph.add(op::Gather{{op::Gather::indexed}}, {graph.weight({3}), index}));
  return save({.graph = graph, .inputs = {"index", "table"}, .outputs = {"element"}},
              {{"table", array<float>(DType::F32, {3}, {7, 8, 9})}});
}

}  // namespace programs

#include "seeds.h"

#include "../cpp/compiler/random_graph.h"
#include "deploy/encoding.h"
#include "passes/quantize.h"
#include "program.h"
#include "readers.h"

namespace vitrify::fuzz {
namespace {

constexpr int random_programs = 60;

file::Array zeros(DType dtype, const Integers& shape) {
  return {dtype, shape, file::Bytes::copy(std::string(file::count_bytes(dtype, shape), 0))};
}

/// Weights of a fixed shape are stored, and so is every other input that is overwritten.
file::Archive archive_of(const Graph& graph) {
  file::Archive archive;
  file::Entry& entry = archive.entries.emplace_back(file::Entry{graph});
  for (size_t id = 0; id < graph.symbols().size(); ++id) {
    entry.symbols.push_back(fmt::format("s{}", id));
  }
  for (int position = 0; position < std::ssize(graph.inputs()); ++position) {
    const Input& input = graph.inputs()[position];
    const auto& [dtype, shape] = graph[input.value].type;
    const std::string& name = entry.inputs.emplace_back(fmt::format("x{}", position));
    const bool is_state =
        position % 2 == 1 && std::ranges::count(graph.outputs(), position, &Output::overwrites) > 0;
    if ((input.is_weight || is_state) && std::ranges::all_of(shape, &Extent::is_constant)) {
      archive.tensors[name] = zeros(dtype, file::evaluate(shape, {}));
    }
  }
  for (const Output& output : graph.outputs()) {
    if (!output.overwrites) entry.outputs.push_back(fmt::format("y{}", entry.outputs.size()));
  }
  return archive;
}

Sketch layer() {
  Sketch g;
  g.output(g.relu(g.linear(g.input({g.symbol(9, 1), 64}), 19)));
  return g;
}

/// As it is saved: the file holds the codes, and an encoder for refitting.
file::Archive quantized(const Graph& graph, const passes::Choice& choice) {
  const passes::Layers layers = passes::find_layers(graph);
  file::Archive archive = archive_of(passes::quantize(graph, layers, {&choice, 1}));
  deploy::split_off_encoders(archive);
  const file::Entry& entry = archive.entries.front();
  for (size_t position = 0; const Input& input : entry.graph.inputs()) {
    const auto& [dtype, shape] = entry.graph[input.value].type;
    const std::string& name = entry.inputs[position++];
    if (input.is_weight) archive.tensors[name] = zeros(dtype, file::evaluate(shape, {}));
  }
  return archive;
}

/// It draws random words, and one of them is a size.
file::Archive measuring() {
  Sketch g;
  const Extent n = g.symbol(5, 1);
  const Extent count = g.symbol(3, 0);
  const Value x = g.tanh(g.input({n}));
  const Value word = g.sum(g.cast(g.input({2}, DType::I32), DType::I64), {0});
  const Value size = g.map(ElementOp::And, {build::reshape(g, word, {}), g.integer(31)});
  g.output(g.sum(build::broadcast(g, build::reshape(g, x, {1, n}), {count, n}), {0}));
  g.output(size);
  file::Archive archive = archive_of(g);
  file::Entry& entry = archive.entries.front();
  entry.outputs.pop_back();
  entry.measured = {1};
  entry.random = entry.inputs.back();
  return archive;
}

/// What random graphs seldom or never hold.
std::vector<Graph> rarities() {
  std::vector<Graph> all;
  const auto add = [&](const auto& build) {
    Sketch g;
    g.output(build(g, g.symbol(13, 1)));
    all.push_back(g);
  };
  add([](Sketch& g, const Extent& n) {
    return g.convolve(g.input({1, 35, n, 19}), {37, 3, 1, 1});
  });
  add([](Sketch& g, const Extent& n) {
    const auto half = [&](Value value) { return g.cast(value, DType::F32); };
    return g.matmul(half(g.input({n, 21}, DType::BF16)), half(g.weight({21, 19}, DType::BF16)));
  });
  add([](Sketch& g, const Extent& n) {
    const auto wide = [&](Value value) { return g.cast(value, DType::I32); };
    return g.matmul(wide(g.input({n, 21}, DType::U8)), wide(g.weight({21, 19}, DType::I8)));
  });
  add([](Sketch& g, const Extent& n) {
    return g.matmul(g.input({n, 12}),
                    g.add(op::Spread{}, {g.weight({6, 5}), g.weight({6, 5}, DType::U8)}));
  });
  add([](Sketch& g, const Extent& n) {
    const Value places = g.map(ElementOp::Rem, {g.add(op::Iota{n + 7}), g.add(op::Size{n})});
    return g.add(op::Gather{{op::Gather::indexed}}, {g.input({n}), places});
  });
  add([](Sketch& g, const Extent& n) {
    const Value x = g.input({2, n, 7});
    const Value scores = g.times(g.matmul(x, g.transpose(g.tanh(x))), g.constant(0.5));
    return g.matmul(g.softmax(g.plus(scores, g.input({n, n})), 2), x);
  });
  add([](Sketch& g, const Extent& n) {
    const Value x = g.input({n, 11});
    return g.plus(g.times(g.linear(x, 17), g.weight({17})), g.linear(x, 17));
  });
  add([](Sketch& g, const Extent& n) {
    const Value x = g.input({n, 21});
    return g.add(op::ReduceRanges{ElementOp::Add, 0},
                 {x, g.input({3}, DType::I64), g.input({3}, DType::I64)});
  });
  return all;
}

}  // namespace

std::vector<std::string> npy_seeds() {
  std::vector<std::string> seeds;
  const auto add = [&](char version, std::string_view header, size_t bytes) {
    std::string& seed = seeds.emplace_back("\x93NUMPY");
    seed += {version, 0, static_cast<char>(header.size() + 1), 0};
    seed.append(version > 1 ? 2 : 0, 0).append(header).append("\n").append(bytes, 1);
  };
  add(1, "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }   ", 24);
  add(1, "{'descr': '|b1', 'fortran_order': False, 'shape': (), }", 1);
  add(2, "{'descr': '>i8', 'fortran_order': True, 'shape': (2, 1, 3), }", 48);
  add(3, R"({"shape": (0, 1000000000000), "descr": "<f2", "fortran_order": True})", 0);
  return seeds;
}

std::vector<std::string> safetensors_seeds() {
  const file::Safetensors mixed{{{"note", "text"}},
                                {{"a", zeros(DType::F32, {2, 3})},
                                 {"b", zeros(DType::Bool, {})},
                                 {"c", zeros(DType::BF16, {0, 1000000000000})}}};
  return {joined(file::write_safetensors({})), joined(file::write_safetensors(mixed))};
}

std::vector<std::string> archive_seeds() {
  Sketch g;
  g.output(g.linear(g.input({g.symbol(9, 1), 4}), 2));
  return {joined(file::write_archive(archive_of(g))),
          joined(file::write_archive(quantized(g, {&passes::scheme_named("int8wo")})))};
}

std::vector<std::string> program_seeds() {
  std::vector<std::string> seeds{program_text(measuring())};
  for (const Graph& graph : rarities()) seeds.push_back(program_text(archive_of(graph)));
  Sketch image;
  image.output(image.convolve(image.input({1, 19, image.symbol(6, 1), 5}), {17, 3, 2, 1}));
  for (const passes::Scheme& scheme : passes::schemes()) {
    seeds.push_back(program_text(quantized(layer(), {&scheme})));
    if (scheme.allows_sparsity())
      seeds.push_back(program_text(quantized(layer(), {&scheme, true})));
    if (scheme.covers_convolutions()) seeds.push_back(program_text(quantized(image, {&scheme})));
  }
  for (int seed = 0; seed < random_programs; ++seed) {
    seeds.push_back(program_text(archive_of(RandomGraph(seed, /*is_strided=*/false).graph)));
  }
  return seeds;
}

}  // namespace vitrify::fuzz

#include "deploy/finish.h"

#include <set>

#include "base/error.h"
#include "deploy/encoding.h"
#include "graph/analysis.h"
#include "graph/rewrite.h"

namespace vitrify::deploy {
namespace {

void drop_unused_weights(file::Entry& entry) {
  const Graph old = prune(entry.graph);
  const PerValue<Uses> uses = find_uses(old);
  Graph graph = old.with_same_sizes();
  std::map<Value, Value> inputs;
  std::vector<std::string> names;
  std::vector<int> positions;
  for (const Input& input : old.inputs()) {
    const std::string& name = entry.inputs[positions.size()];
    positions.push_back(static_cast<int>(names.size()));
    if (input.is_weight && uses[input.value].count() == 0) continue;
    inputs[input.value] = graph.add_input(old[input.value].type, input.strides, input.is_weight);
    names.push_back(name);
  }
  const Values results = copy_nodes(graph, old, output_values(old), inputs);
  for (size_t i = 0; Output output : old.outputs()) {
    if (output.overwrites) output.overwrites = positions[*output.overwrites];
    copy_output(graph, output, results[i++]);
  }
  entry.graph = std::move(graph);
  entry.inputs = std::move(names);
}

}  // namespace

file::Archive as_loaded(const file::Archive& archive) {
  try {
    return file::unflatten(file::flatten(archive));
  } catch (const Error& error) {
    fail(ErrorKind::Unsupported, "the model cannot be saved: {}", error.what());
  }
}

file::Archive finish(file::Archive draft, int threads) {
  const auto aliases = std::exchange(draft.aliases, {});
  draft.entries.at(0).graph = prune(draft.entries.at(0).graph);
  // This checks the tensors against the graph, before anything reads them.
  file::Archive archive = as_loaded(draft);
  split_off_encoders(archive);
  file::Entry& entry = archive.entries.front();
  drop_unused_weights(entry);

  std::set<std::string> named(entry.inputs.begin(), entry.inputs.end());
  archive.tensors = encode(archive.encoders, draft.tensors, {}, threads);
  const auto keep = [&](const std::string& name) {
    const auto given = draft.tensors.find(name);
    if (given == draft.tensors.end() || archive.tensors.contains(name)) return;
    archive.tensors.emplace(name, file::Array::copy(given->second.view()));
  };
  for (const std::string& name : entry.inputs) keep(name);
  for (const file::Encoder& encoder : archive.encoders) {
    for (const file::Encoder::Use& use : encoder.uses) {
      for (const std::string& source : use.sources) {
        named.insert(source);
        // Vectors are small, and no state_dict holds those that calibration made.
        if (draft.tensors.at(source).shape.size() <= 1) keep(source);
      }
    }
  }
  for (const auto& [alias, name] : aliases) {
    if (named.contains(name)) archive.aliases[alias] = name;
  }
  return as_loaded(archive);
}

}  // namespace vitrify::deploy

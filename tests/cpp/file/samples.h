#pragma once

#include <gmock/gmock.h>

#include "base/error.h"
#include "file/archive.h"

namespace vitrify::file {

inline Bytes joined(std::span<const Bytes> pieces) {
  std::string text;
  for (const Bytes& piece : pieces) text += piece.text();
  return Bytes::copy(text);
}

inline Array floats(const Integers& shape, std::vector<float> values) {
  values.resize(count_bytes(DType::F32, shape) / sizeof(float));
  return Array::copy({DType::F32, shape, {}, values.data()});
}

/// Names the symbols s0, s1, ..., the inputs x0, x1, ... and the outputs y0, y1, ... Each weight
/// gets bytes that make small numbers, and depend on `seed`.
inline Archive archive_of(const Graph& graph, int seed = 0) {
  Archive archive;
  Entry& entry = archive.entries.emplace_back(Entry{graph});
  while (entry.symbols.size() < graph.symbols().size()) {
    entry.symbols.push_back(fmt::format("s{}", entry.symbols.size()));
  }
  for (const Input& input : graph.inputs()) {
    const std::string name = entry.inputs.emplace_back(fmt::format("x{}", entry.inputs.size()));
    if (!input.is_weight) continue;
    const Integers shape = evaluate(graph.shape(input.value), {});
    std::vector<float> values(count_bytes(DType::F32, shape) / sizeof(float));
    for (float& value : values)
      value = static_cast<float>((seed = (seed * 75 + 74) % 65537) % 201 - 100) / 100;
    archive.tensors.emplace(name, floats(shape, values));
  }
  for (const Output& output : graph.outputs()) {
    if (!output.overwrites) entry.outputs.push_back(fmt::format("y{}", entry.outputs.size()));
  }
  return archive;
}

inline auto fails(ErrorKind kind, const std::string& words) {
  using namespace testing;
  return Throws<Error>(
      AllOf(Property(&Error::kind, kind), Property(&Error::what, HasSubstr(words))));
}

}  // namespace vitrify::file

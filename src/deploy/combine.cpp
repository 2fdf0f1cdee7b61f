#include "deploy/combine.h"

#include <algorithm>

#include "base/error.h"
#include "deploy/finish.h"

namespace vitrify::deploy {
namespace {

using file::Archive;
using Names = std::set<std::string>;

bool are_equal(const file::Array& a, const file::Array& b) {
  return a.dtype == b.dtype && a.shape == b.shape && a.bytes.text() == b.bytes.text();
}

/// The names of the inputs that calls give, which no stored tensor may take.
Names find_ports(std::span<const Archive> parts) {
  Names ports;
  for (const Archive& part : parts) {
    for (const file::Entry& entry : part.entries) {
      for (const std::string& name : entry.inputs) {
        if (!part.tensors.contains(name)) ports.insert(name);
      }
    }
  }
  return ports;
}

/// The tensors of `part` that cannot keep their names beside `all`, with their sources.
Names find_conflicts(const Archive& all, const Archive& part, const Names& ports,
                     const Names& state) {
  Names names;
  for (const auto& [name, array] : part.tensors) {
    const auto known = all.tensors.find(name);
    const bool differs = known != all.tensors.end() && !are_equal(known->second, array);
    if (!differs && !ports.contains(name) && !all.aliases.contains(name)) continue;
    require(!state.contains(name),
            "the state '{}' of '{}' is something else in another entry: export them from one "
            "model, in one state",
            name, part.entries.front().name);
    names.insert(name);
  }
  for (const file::Encoder& encoder : part.encoders) {
    for (const auto& [sources, result] : encoder.uses) {
      for (const std::string& source : sources) {
        require(!state.contains(source), "one entry writes to '{}', which another has quantized",
                source);
        if (names.contains(result) && !part.tensors.contains(source)) names.insert(source);
      }
    }
  }
  return names;
}

void add(Archive& all, Archive part, const Names& conflicts) {
  const std::string prefix = part.entries.front().name + '.';
  const auto renamed = [&](const std::string& name) {
    return conflicts.contains(name) ? prefix + name : name;
  };
  for (file::Encoder& encoder : part.encoders) {
    for (auto& [sources, result] : encoder.uses) {
      std::ranges::transform(sources, sources.begin(), renamed);
      result = renamed(result);
    }
    std::erase_if(encoder.uses, [&](const auto& use) { return all.tensors.contains(use.result); });
    if (!encoder.uses.empty()) all.encoders.push_back(std::move(encoder));
  }
  for (const auto& [name, array] : part.tensors) {
    const auto [held, is_new] = all.tensors.emplace(renamed(name), array);
    require(is_new || !conflicts.contains(name), "two tensors would be called '{}'", held->first);
  }
  for (const auto& [alias, name] : part.aliases) {
    const bool is_taken = conflicts.contains(name) || all.tensors.contains(alias);
    all.aliases.emplace(is_taken ? prefix + alias : alias, renamed(name));
  }
  for (const auto& [name, bytes] : part.files) {
    require(all.files.emplace(name, bytes).first->second.text() == bytes.text(),
            "two programs carry different files called '{}'", name);
  }
  for (file::Entry& entry : part.entries) {
    require(std::ranges::count(all.entries, entry.name, &file::Entry::name) == 0,
            "two entries are called '{}'", entry.name);
    std::ranges::transform(entry.inputs, entry.inputs.begin(), renamed);
    all.entries.push_back(std::move(entry));
  }
}

}  // namespace

Archive combine(std::span<const Archive> parts) {
  require(!parts.empty(), "a program needs an entry");
  const Names ports = find_ports(parts);
  Names state;
  for (const Archive& part : parts) state.merge(file::state_names(part));
  Archive all;
  for (const Archive& part : parts) add(all, part, find_conflicts(all, part, ports, state));
  // What one entry took for a weight may now be state.
  return as_loaded(all);
}

}  // namespace vitrify::deploy

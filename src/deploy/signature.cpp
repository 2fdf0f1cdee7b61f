#include "deploy/signature.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/checked.h"
#include "base/text.h"

namespace vitrify::deploy {
namespace {

/// Prints an extent with each symbol's name in place of its number.
std::string with_names(const Extent& extent, const std::vector<std::string>& names) {
  const std::string plain = extent.to_string();
  std::string text;
  for (size_t i = 0, digits = 0; i < plain.size(); i += 1 + std::exchange(digits, 0)) {
    text += plain[i] == 's' ? names[std::stoi(plain.substr(i + 1), &digits)] : plain.substr(i, 1);
  }
  return text;
}

Port make_port(const std::string& name, const Type& type, const file::Archive& archive) {
  Port port{name, type};
  for (const Extent& size : type.shape) {
    port.min_shape.push_back(std::max<int64_t>(size.range().low, 0));
    port.opt_shape.push_back(archive.graph.estimate(size));
    port.max_shape.push_back(size.range().high);
    port.dimensions.push_back(with_names(size, archive.symbols));
  }
  return port;
}

std::string describe(const Port& port) {
  return fmt::format("{}[{}]", name(port.type.dtype), join(port.dimensions, ", ", std::identity()));
}

[[noreturn]] void refuse(const Port& port, const file::View& given, const std::string& reason) {
  fail(ErrorKind::Invalid, "the input '{}' is {}, but must be {}{}", port.name,
       file::describe(given.dtype, given.shape), describe(port), reason);
}

void check_alone(const Port& port, const file::View& given) {
  if (given.dtype != port.type.dtype) refuse(port, given, ": its dtype differs");
  if (given.shape.size() != port.type.shape.size()) refuse(port, given, ": its rank differs");
  for (size_t axis = 0; const int64_t size : given.shape) {
    const int64_t least = port.min_shape[axis];
    const int64_t most = port.max_shape[axis];
    if (size < least || size > most) {
      const std::string range = least == most ? fmt::format("of size {}", least)
                                : most == INT64_MAX
                                    ? fmt::format("of size {} or more", least)
                                    : fmt::format("in the range {} to {}", least, most);
      refuse(port, given, fmt::format(", with axis {} {}", axis, range));
    }
    ++axis;
  }
}

}  // namespace

Signature::Signature(const file::Archive& archive)
    : symbol_names_(archive.symbols), checks_(archive.graph.checks()) {
  const Graph& graph = archive.graph;
  for (int position = 0; position < std::ssize(archive.inputs); ++position) {
    const std::string& name = archive.inputs[position];
    if (archive.tensors.contains(name)) continue;
    inputs_.push_back(make_port(name, graph[graph.inputs()[position].value].type, archive));
    inputs_.back().is_written =
        std::ranges::count(graph.outputs(), position, &Output::overwrites) > 0;
  }
  for (const Output& output : graph.outputs()) {
    if (output.overwrites) continue;
    outputs_.push_back(
        make_port(archive.outputs.at(outputs_.size()), graph[output.value].type, archive));
  }
  for (int id = 0; id < std::ssize(symbol_names_); ++id) sources_.push_back(find_source(id));
}

Signature::Source Signature::find_source(int symbol) const {
  for (size_t input = 0; input < inputs_.size(); ++input) {
    for (size_t axis = 0; axis < inputs_[input].type.shape.size(); ++axis) {
      const Extent& size = inputs_[input].type.shape[axis];
      if (size.terms().size() != 1) continue;
      const auto& [factor, atoms] = size.terms().front();
      if (atoms.size() == 1 && atoms[0]->kind == Atom::Kind::Symbol && atoms[0]->id == symbol) {
        return {input, axis, factor, size.constant_term()};
      }
    }
  }
  fail(ErrorKind::Invalid, "no input's shape determines the size '{}'", symbol_names_[symbol]);
}

Integers Signature::bind(std::span<const file::View> inputs) const {
  if (inputs.size() != inputs_.size()) {
    const std::string names = join(inputs_, ", ", [](const Port& port) { return port.name; });
    fail(ErrorKind::Invalid, "the program takes {} input{} ({}), but got {}", inputs_.size(),
         inputs_.size() == 1 ? "" : "s", names, inputs.size());
  }
  for (size_t i = 0; i < inputs.size(); ++i) check_alone(inputs_[i], inputs[i]);

  Integers sizes;
  for (const auto& [input, axis, factor, offset] : sources_) {
    sizes.push_back(checked::floor_div(checked::add(inputs[input].shape[axis], -offset), factor));
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (size_t axis = 0; const Extent& size : inputs_[i].type.shape) {
      if (size.evaluate(sizes) != inputs[i].shape[axis]) {
        refuse(inputs_[i], inputs[i], explain_mismatch(i, axis, sizes));
      }
      ++axis;
    }
  }
  for (const auto& [slack, what] : checks_) {
    if (slack.evaluate(sizes) >= 0) continue;
    fail(ErrorKind::Invalid, "the sizes do not suit {}: {} must not be negative, and {}", what,
         with_names(slack, symbol_names_), origins(slack, sizes));
  }
  return sizes;
}

std::string Signature::explain_mismatch(size_t input, size_t axis, const Integers& sizes) const {
  const auto is_here = [&](const Source& each) { return each.input == input && each.axis == axis; };
  if (std::ranges::any_of(sources_, is_here)) {
    return fmt::format(": no whole number makes axis {} fit", axis);
  }
  return ", where " + origins(inputs_[input].type.shape[axis], sizes);
}

std::string Signature::origins(const Extent& extent, const Integers& sizes) const {
  std::set<int> ids;
  extent.for_each_atom([&](const Atom& atom) {
    if (atom.kind == Atom::Kind::Symbol) ids.insert(atom.id);
  });
  return join(ids, " and ", [&](int id) {
    return fmt::format("{} is {} (from axis {} of '{}')", symbol_names_[id], sizes[id],
                       sources_[id].axis, inputs_[sources_[id].input].name);
  });
}

Integers Signature::output_shape(size_t position, const Integers& sizes) const {
  return file::evaluate(outputs_.at(position).type.shape, sizes);
}

}  // namespace vitrify::deploy

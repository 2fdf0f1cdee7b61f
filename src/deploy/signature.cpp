#include "deploy/signature.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "base/checked.h"
#include "base/text.h"
#include "deploy/conditions.h"
#include "deploy/segments.h"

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

Port make_port(const std::string& name, const Type& type, const file::Entry& entry) {
  Port port{name, type};
  for (const Extent& size : type.shape) {
    port.min_shape.push_back(std::max<int64_t>(size.range().low, 0));
    port.opt_shape.push_back(entry.graph.estimate(size));
    port.max_shape.push_back(size.range().high);
    port.dimensions.push_back(with_names(size, entry.symbols));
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

Signature::Signature(const file::Archive& archive, size_t entry) {
  const file::Entry& own = archive.entries.at(entry);
  const Graph& graph = own.graph;
  symbol_names_ = own.symbols;
  symbols_ = graph.symbols();
  measured_ = own.measured;
  const auto is_measured = [&](const Extent& size) { return depends_on_any(size, measured_); };
  for (const auto& check : graph.checks()) {
    if (!is_measured(check.first)) checks_.insert(check);
  }
  for (int position = 0; position < std::ssize(own.inputs); ++position) {
    const std::string& name = own.inputs[position];
    if (archive.tensors.contains(name) || name == own.random) continue;
    inputs_.push_back(make_port(name, graph[graph.inputs()[position].value].type, own));
    inputs_.back().is_written =
        std::ranges::count(graph.outputs(), position, &Output::overwrites) > 0;
  }
  for (const Output& output : graph.outputs()) {
    if (output.overwrites || outputs_.size() == own.outputs.size()) continue;
    outputs_.push_back(make_port(own.outputs[outputs_.size()], graph[output.value].type, own));
    if (std::ranges::any_of(graph[output.value].type.shape, is_measured))
      knows_output_shapes_ = false;
  }
  for (int id = 0; id < std::ssize(symbol_names_); ++id) {
    if (std::ranges::count(measured_, id) > 0) continue;
    const std::vector<Source> all = find_sources(id);
    require(!all.empty(), "no input's shape determines the size '{}'", symbol_names_[id]);
    sources_[id] = all.front();
  }
}

std::vector<Signature::Source> Signature::find_sources(int symbol) const {
  std::vector<Source> found;
  for (size_t input = 0; input < inputs_.size(); ++input) {
    for (size_t axis = 0; axis < inputs_[input].type.shape.size(); ++axis) {
      const Extent& size = inputs_[input].type.shape[axis];
      if (size.terms().size() != 1) continue;
      const auto& [factor, atoms] = size.terms().front();
      if (atoms.size() == 1 && atoms[0]->kind == Atom::Kind::Symbol && atoms[0]->id == symbol) {
        found.push_back({input, axis, factor, size.constant_term()});
      }
    }
  }
  return found;
}

int64_t Signature::solve(const Source& source, const Integers& shape) {
  return checked::floor_div(checked::add(shape[source.axis], -source.offset), source.factor);
}

Integers Signature::sizes_beside(std::span<const Integers> shapes) const {
  Integers sizes;
  for (const Symbol& symbol : symbols_) {
    int64_t size = symbol.hint;
    for (const Source& source : find_sources(static_cast<int>(sizes.size()))) {
      if (source.axis < shapes[source.input].size()) size = solve(source, shapes[source.input]);
    }
    sizes.push_back(std::clamp(size, symbol.range.low, symbol.range.high));
  }
  return sizes;
}

Integers Signature::bind(std::span<const file::View> inputs) const {
  if (inputs.size() != inputs_.size()) {
    const std::string names = join(inputs_, ", ", [](const Port& port) { return port.name; });
    fail(ErrorKind::Invalid, "the program takes {} input{} ({}), but got {}", inputs_.size(),
         inputs_.size() == 1 ? "" : "s", names, inputs.size());
  }
  for (size_t i = 0; i < inputs.size(); ++i) check_alone(inputs_[i], inputs[i]);

  Integers sizes;
  for (const Symbol& symbol : symbols_) sizes.push_back(symbol.hint);
  for (const auto& [id, source] : sources_) sizes[id] = solve(source, inputs[source.input].shape);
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
    fail(ErrorKind::Invalid, "{}, for {}", explain_check(slack, sizes), what);
  }
  return sizes;
}

std::string Signature::explain_check(const Extent& slack, const Integers& sizes) const {
  for (const auto& [id, source] : sources_) {
    const std::array own{id};
    if (!depends_on_any(slack, own) || source.factor != 1) continue;
    Integers others = sizes;
    // A check on other sizes alone may fail too, whatever this one is.
    const auto holds = [&](const auto& check) {
      return check.first.evaluate(others) >= 0 || !depends_on_any(check.first, own);
    };
    const Port& port = inputs_[source.input];
    const int64_t offset = source.offset;
    const auto suits = [&](int64_t size) {
      others[own[0]] = size - offset;
      return std::ranges::all_of(checks_, holds);
    };
    const Range range{port.min_shape[source.axis], port.max_shape[source.axis]};
    if (const auto words = describe_suitable(sizes[id] + offset, range, suits)) {
      return fmt::format("axis {} of '{}' is {}, and must be {}", source.axis, port.name,
                         sizes[id] + offset, *words);
    }
  }
  return fmt::format("{} must not be negative, and {}", with_names(slack, symbol_names_),
                     origins(slack, sizes));
}

std::string Signature::explain_mismatch(size_t input, size_t axis, const Integers& sizes) const {
  const auto is_here = [&](const auto& each) {
    return each.second.input == input && each.second.axis == axis;
  };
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
                       sources_.at(id).axis, inputs_[sources_.at(id).input].name);
  });
}

Integers Signature::output_shape(size_t position, const Integers& sizes) const {
  const Port& port = outputs_.at(position);
  for (const Extent& size : port.type.shape) {
    require(!depends_on_any(size, measured_),
            "the shape of the output '{}' depends on data, so the call must allocate it",
            port.name);
  }
  return file::evaluate(port.type.shape, sizes);
}

}  // namespace vitrify::deploy

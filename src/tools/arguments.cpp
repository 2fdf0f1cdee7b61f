#include "arguments.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <numeric>
#include <set>

#include "base/text.h"
#include "file/npy.h"
#include "file/safetensors.h"

namespace vitrify::run {
namespace {

namespace fs = std::filesystem;

using Arrays = std::map<std::string, file::Array>;

std::string names_of(Ports ports) {
  if (ports.empty()) return "none";
  return join(ports, ", ", [](const deploy::Port& port) { return port.name; });
}

std::string names_of(const Arrays& arrays) {
  if (arrays.empty()) return "no tensor";
  return join(arrays, ", ", [](const auto& entry) { return entry.first; });
}

/// What a file holds: one array without a name, or any number with names.
struct Contents {
  std::optional<file::Array> unnamed;
  Arrays named;
};

/// A file is known by its first bytes. Its name only decides the error, if it is of neither kind.
Contents read_file(const fs::path& path) {
  const file::Bytes bytes = file::Bytes::map(path);
  try {
    if (file::is_npy(bytes) || path.extension() == ".npy" || path.extension() == ".npz") {
      return {.unnamed = file::read_npy(bytes)};
    }
    return {.named = file::read_safetensors(bytes).arrays};
  } catch (const Error& error) {
    fail(error.kind(), "{}: {}", path.string(), error.what());
  }
}

file::Array choose(const Contents& contents, const std::string& name, const std::string& path) {
  if (contents.unnamed) return *contents.unnamed;
  if (contents.named.contains(name)) return contents.named.at(name);
  if (contents.named.size() == 1) return contents.named.begin()->second;
  misuse("{} has no tensor '{}': it holds {}", path, name, names_of(contents.named));
}

bool names_npy(const fs::path& path) { return path.extension() == ".npy"; }

void check_writable(const fs::path& path) {
  const fs::path folder = fs::absolute(path).parent_path() / "";
  std::error_code ignored;
  int number = fs::is_directory(path, ignored) ? EISDIR : 0;
  if (access(folder.c_str(), W_OK) != 0) number = errno;
  if (number == 0) return;
  fail(ErrorKind::System, "cannot write {}: {}", path.string(), std::strerror(number));
}

void check_format(const Destination& destination, Ports ports) {
  std::set<std::string> names;
  for (const size_t position : destination.ports) {
    const deploy::Port& port = ports[position];
    if (names_npy(destination.path) && !file::npy_can_hold(port.type.dtype)) {
      misuse("output '{}' is {}, which NumPy lacks: write it to a .safetensors file", port.name,
             name(port.type.dtype));
    }
    if (!names.insert(port.name).second) {
      misuse("two outputs are called '{}': write them to .npy files", port.name);
    }
  }
}

}  // namespace

Argument split_argument(const std::string& text, Ports ports, std::string_view role) {
  for (size_t i = 0; i < ports.size(); ++i) {
    if (text.starts_with(ports[i].name + '=')) return {i, text.substr(ports[i].name.size() + 1)};
  }
  if (const size_t equals = text.find('='); equals < text.find('/')) {
    misuse("the program has no {} '{}': it has {}", role, text.substr(0, equals), names_of(ports));
  }
  return {std::nullopt, text};
}

std::vector<std::optional<file::Array>> read_inputs(std::span<const std::string> arguments,
                                                    Ports ports) {
  std::vector<std::optional<file::Array>> inputs(ports.size());
  const auto give = [&](size_t port, const file::Array& array) {
    if (inputs[port]) misuse("input '{}' is given twice", ports[port].name);
    inputs[port] = array;
  };

  std::vector<std::pair<std::string, file::Array>> by_position;
  for (const std::string& text : arguments) {
    const auto [port, path] = split_argument(text, ports, "input");
    const Contents contents = read_file(path);
    if (port) {
      give(*port, choose(contents, ports[*port].name, path));
    } else if (contents.unnamed) {
      by_position.emplace_back(path, *contents.unnamed);
    } else {
      const auto is_held = [&](const deploy::Port& p) { return contents.named.contains(p.name); };
      if (std::ranges::none_of(ports, is_held)) {
        misuse("{} holds {}, but the program's inputs are: {}", path, names_of(contents.named),
               names_of(ports));
      }
      for (size_t i = 0; i < ports.size(); ++i) {
        if (is_held(ports[i])) give(i, contents.named.at(ports[i].name));
      }
    }
  }

  for (const auto& [path, array] : by_position) {
    const auto next = std::ranges::find(inputs, false, &std::optional<file::Array>::has_value);
    if (next == inputs.end()) {
      misuse("no input is left for {}: the program has {}", path, names_of(ports));
    }
    *next = array;
  }
  return inputs;
}

std::vector<Destination> plan_outputs(std::span<const std::string> arguments, Ports ports) {
  std::vector<Destination> destinations;
  std::set<size_t> taken;
  for (const std::string& text : arguments) {
    const auto [port, path] = split_argument(text, ports, "output");
    Destination& destination = destinations.emplace_back(Destination{path});
    if (!names_npy(path) && destination.path.extension() != ".safetensors") {
      misuse("the name of an output file must end in .npy or .safetensors, unlike '{}'", path);
    }
    if (port) {
      destination.ports = {*port};
      taken.insert(*port);
    } else if (!names_npy(path)) {
      destination.ports.resize(ports.size());
      std::iota(destination.ports.begin(), destination.ports.end(), 0);
    }
  }

  std::set<fs::path> paths;
  size_t next = 0;
  for (Destination& destination : destinations) {
    const std::string path = destination.path.string();
    if (names_npy(path) && destination.ports.empty()) {
      while (taken.contains(next)) ++next;
      if (next == ports.size()) {
        misuse("no output is left for {}: the program has {}", path, names_of(ports));
      }
      destination.ports = {next++};
    }
    check_format(destination, ports);
    check_writable(path);
    if (!paths.insert(fs::weakly_canonical(fs::absolute(path))).second) {
      misuse("{} would be written twice", path);
    }
  }
  return destinations;
}

void write_output(const Destination& destination, Ports ports,
                  std::span<const file::Array> arrays) {
  if (names_npy(destination.path)) {
    return file::write_atomically(destination.path, file::write_npy(arrays[destination.ports[0]]));
  }
  file::Safetensors contents;
  for (const size_t port : destination.ports) contents.arrays[ports[port].name] = arrays[port];
  file::write_atomically(destination.path, file::write_safetensors(contents));
}

}  // namespace vitrify::run

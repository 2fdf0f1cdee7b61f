#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "commands.h"
#include "deploy/signature.h"

/// The files that a command line names, and the inputs and outputs that they stand for.
namespace vitrify::run {

using Ports = std::span<const deploy::Port>;

template <typename... Args>
[[noreturn]] void misuse(fmt::format_string<Args...> format, Args&&... args) {
  throw UsageError(fmt::format(format, std::forward<Args>(args)...));
}

/// "NAME=VALUE", or a value alone.
struct Argument {
  std::optional<size_t> port;
  std::string value;
};

/// An equals sign after a slash belongs to a path. `role` is "input" or "output", for errors.
Argument split_argument(const std::string& text, Ports ports, std::string_view role);

/// For each port, its array if the arguments give one.
std::vector<std::optional<file::Array>> read_inputs(std::span<const std::string> arguments,
                                                    Ports ports);

/// A file to write.
struct Destination {
  std::filesystem::path path;
  std::vector<size_t> ports;
};

/// Refuses now, before any work is done, what could not be written.
std::vector<Destination> plan_outputs(std::span<const std::string> arguments, Ports ports);

/// `arrays` has an entry for each port.
void write_output(const Destination& destination, Ports ports, std::span<const file::Array> arrays);

}  // namespace vitrify::run

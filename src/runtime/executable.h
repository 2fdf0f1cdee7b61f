#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "graph/graph.h"
#include "runtime/arena.h"
#include "runtime/device.h"

namespace vitrify::runtime {

class Executable;

namespace command {

struct Run {
  std::shared_ptr<const CompiledKernel> kernel;
  int number = 0;
  /// Whether the contents of an input decide if it reports a fault, and not the sizes alone.
  bool faults_by_data = true;
  bool joins_previous = false;  ///< As in `Launch`.
};

/// Its slots are the condition, the inputs of both sides, and their outputs.
struct Branch {
  std::array<std::shared_ptr<const Executable>, 2> sides;
};

/// Its slots are the inputs of the body, of which the first is the condition.
struct Repeat {
  std::shared_ptr<const Executable> body;
  std::optional<Extent> trips;  ///< If they follow from the sizes, the condition is never read.
};

}  // namespace command

struct Command {
  std::variant<command::Run, command::Branch, command::Repeat> action;
  std::vector<int> buffers;  ///< The buffer in each slot.
  Integers origins;          ///< The byte of that buffer at which the slot points.
};

/// The sides of a branch, or the body of a loop.
std::span<const std::shared_ptr<const Executable>> regions_of(const Command& each);

/// What a call must bring.
struct Interface {
  static Interface of(const Graph& graph);

  std::vector<Symbol> symbols;
  std::map<Extent, std::string> checks;
  size_t inputs = 0;
  Shape output_bytes;
};

/// A graph as a list of commands. Any number of threads may run it at once.
class Executable {
 public:
  Executable(Interface interface, std::vector<Buffer> buffers, std::vector<Command> commands);

  /// Throws if the sizes fail a check, or a kernel reports a fault.
  void run(Device& device, std::span<const int64_t> sizes, std::span<const void* const> inputs,
           std::span<void* const> outputs) const;

  int64_t arena_bytes(std::span<const int64_t> sizes) const;
  /// Whether any command has the input at this position.
  bool uses_input(int position) const;

  const Interface& interface() const { return interface_; }
  const std::vector<Buffer>& buffers() const { return buffers_; }
  const std::vector<Command>& commands() const { return commands_; }

 private:
  /// All that follows from the sizes. Calls mostly repeat them, so the latest few are kept.
  struct Binding;
  /// The commands of one call, with their addresses.
  class Frame;

  /// Where a slot points. A call finds the caches cold, so it reads these from one array.
  struct Place {
    enum Base : uint8_t { Arena, Input, Output } base;
    int number;  ///< Of the buffer in the arena, the input or the output.
    int64_t origin;
  };

  std::shared_ptr<const Binding> bind(std::span<const int64_t> sizes) const;
  void check(std::span<const int64_t> sizes) const;

  Interface interface_;
  std::vector<Buffer> buffers_;
  std::vector<Command> commands_;
  std::vector<Place> slots_;  ///< Those of all the commands, in order.
  std::vector<Lifetime> lifetimes_;
  using Bindings = std::vector<std::shared_ptr<const Binding>>;
  mutable std::atomic<std::shared_ptr<const Bindings>> recent_{
      std::make_shared<const Bindings>()};  ///< The newest first.
};

}  // namespace vitrify::runtime

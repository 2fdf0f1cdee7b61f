#pragma once

#include <stdexcept>
#include <string>
#include <vector>

/// The commands of vitrify-run. Wherever `threads` is 0, it means as many as the process may use.
namespace vitrify::run {

/// A mistake on the command line.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct RunCommand {
  std::string program;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  int threads = 0;
};

struct BenchCommand {
  std::string program;
  std::vector<std::string> inputs;
  std::vector<std::string> shapes;
  double seconds = 3;
  int calls = 0;  ///< If not 0, it replaces `seconds`.
  int threads = 0;
  bool as_json = false;
};

struct InspectCommand {
  std::string program;
  bool lists_tensors = false;
  bool prints_graph = false;
};

struct WarmCommand {
  std::vector<std::string> programs;
  int threads = 0;
};

void execute(const RunCommand& command);
void execute(const BenchCommand& command);
void execute(const InspectCommand& command);
void execute(const WarmCommand& command);

}  // namespace vitrify::run

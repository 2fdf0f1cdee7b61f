#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "apps/generation.h"

/// The commands of vitrify-run. Wherever `threads` is 0, it means as many as the process may use.
namespace vitrify::run {

/// A mistake on the command line.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Which entry to call, and on what.
struct CallArguments {
  std::string program;
  std::string entry;  ///< If empty, the first.
  std::vector<std::string> inputs;
  std::vector<std::string> texts;  ///< Of the program's first text.
  std::vector<std::pair<std::string, std::string>> named_texts;
  std::optional<uint64_t> seed;
};

struct RunCommand : CallArguments {
  std::vector<std::string> outputs;
  int threads = 0;
  std::string device = "cpu";
};

struct BenchCommand : CallArguments {
  std::vector<std::string> shapes;
  double seconds = 3;
  int calls = 0;  ///< If not 0, it replaces `seconds`.
  int threads = 0;
  std::string device = "cpu";
  bool as_json = false;
};

struct GenerateCommand {
  std::string program;
  std::string sound;  ///< A file.
  apps::Request request;
  std::string device = "cpu";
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
  std::string device = "cpu";
};

void execute(const RunCommand& command);
void execute(const BenchCommand& command);
void execute(const GenerateCommand& command);
void execute(const InspectCommand& command);
void execute(const WarmCommand& command);

}  // namespace vitrify::run

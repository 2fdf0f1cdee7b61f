// The command line of vitrify-run. No other file includes CLI11, which is slow to compile.

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <new>

#include "base/disk_cache.h"
#include "base/error.h"
#include "commands.h"
#include "cpu/isa.h"

namespace vitrify::run {
namespace {

enum Status : uint8_t { Success = 0, Failure = 1, BadUsage = 2, BadFile = 3, BadInputs = 4 };

/// Beyond these, a number is surely a slip.
constexpr int most_threads = 4096;
constexpr int most_calls = 100'000'000;
constexpr double most_seconds = 86'400;

constexpr const char* statuses = R"(Exit status:
  0  success
  1  the system refused, as for a missing file, or Vitrify failed
  2  the command line or the environment is wrong
  3  a file is damaged, foreign or newer
  4  the inputs do not suit the program)";

constexpr const char* input_forms = R"(Inputs:
  FILE.npy           the next input that is not given by name
  FILE.safetensors   each input that it holds, by name
  NAME=FILE          that input)";

constexpr const char* output_forms = R"(Outputs:
  FILE.npy           the next output that is not taken by name
  FILE.safetensors   every output, by name
  NAME=FILE          that output
Without -o, the first elements of each output are printed.

Examples:
  vitrify-run run resnet.vitrify image.npy -o logits.npy
  vitrify-run run bert.vitrify input_ids=ids.npy attention_mask=mask.npy -o all.safetensors)";

/// Found later, a bad variable would pass for a bad input.
void check_environment() {
  try {
    cpu::host_target();
    disk_cache::capacity();
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
}

/// The command that CLI11 is to fill in, and to execute once the whole line has been parsed.
template <typename Command>
Command& command_of(CLI::App* app) {
  const auto command = std::make_shared<Command>();
  app->callback([command] {
    check_environment();
    execute(*command);
  });
  app->footer("");
  return *command;
}

void add_program(CLI::App* app, std::string& program) {
  app->add_option("program", program, "The saved program")->required()->type_name("FILE");
}

void add_threads(CLI::App* app, int& threads) {
  app->add_option("-t,--threads", threads, "By default, as many as the process may use")
      ->check(CLI::Range(1, most_threads).description(""))
      ->type_name("N");
}

void add_run(CLI::App* app) {
  auto& command = command_of<RunCommand>(app);
  add_program(app, command.program);
  app->add_option("inputs", command.inputs, "See below")->type_name("[NAME=]FILE");
  app->add_option("-o,--output", command.outputs, "See below; it may be repeated")
      ->allow_extra_args(false)
      ->type_name("[NAME=]FILE");
  add_threads(app, command.threads);
  app->footer(std::string(input_forms) + "\n\n" + output_forms);
}

void add_bench(CLI::App* app) {
  auto& command = command_of<BenchCommand>(app);
  add_program(app, command.program);
  app->add_option("inputs", command.inputs, "See below")->type_name("[NAME=]FILE");
  app->add_option("--shape", command.shapes, "Of a made-up input, such as image=8x3x224x224")
      ->allow_extra_args(false)
      ->type_name("NAME=SHAPE");
  CLI::Option* seconds = app->add_option("--seconds", command.seconds, "How long to make calls")
                             ->check(CLI::Range(0.0, most_seconds).description(""))
                             ->capture_default_str()
                             ->type_name("S");
  app->add_option("--calls", command.calls, "How many calls to make instead")
      ->check(CLI::Range(1, most_calls).description(""))
      ->excludes(seconds)
      ->type_name("N");
  add_threads(app, command.threads);
  app->add_flag("--json", command.as_json, "Print the figures as JSON, in seconds and bytes");
  app->footer(std::string(input_forms) +
              "\nThe others are made up, at their optimal shapes: random floats, or else ones.");
}

void add_inspect(CLI::App* app) {
  auto& command = command_of<InspectCommand>(app);
  add_program(app, command.program);
  app->add_flag("--tensors", command.lists_tensors, "List each stored tensor");
  app->add_flag("--graph", command.prints_graph, "Print the graph");
}

void add_warm(CLI::App* app) {
  auto& command = command_of<WarmCommand>(app);
  app->add_option("programs", command.programs, "Saved programs")->required()->type_name("FILE");
  add_threads(app, command.threads);
  app->footer("VITRIFY_CACHE_DIR says where the cache is. It fails unless the code was kept.");
}

void parse_and_execute(int count, char** arguments) {
  CLI::App app("Runs the programs that `vitrify export` saves.", "vitrify-run");
  add_run(app.add_subcommand("run", "Compute outputs from .npy or safetensors files"));
  add_bench(app.add_subcommand("bench", "Time loading and calls, and measure memory"));
  add_inspect(app.add_subcommand("inspect", "Verify and describe a program, without compiling"));
  add_warm(app.add_subcommand("warm", "Fill the cache of machine code, for a faster start"));
  app.set_version_flag("--version", "vitrify-run " VITRIFY_RELEASE);
  app.require_subcommand(0, 1);
  app.footer(statuses);
  try {
    app.parse(count, arguments);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return;
  } catch (const CLI::ParseError& error) {
    throw UsageError(std::string(error.what()) + "\nFor help, add --help.");
  }
  if (app.get_subcommands().empty()) throw UsageError("a command is needed\n\n" + app.help());
}

Status status_of(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::BadFile: return BadFile;
    case ErrorKind::Invalid:
    case ErrorKind::IndexRange:
    case ErrorKind::DivisionByZero: return BadInputs;
    default: return Failure;
  }
}

int complain(const char* message, Status status) {
  std::fprintf(stderr, "vitrify-run: %s\n", message);
  return status;
}

}  // namespace
}  // namespace vitrify::run

int main(int count, char** arguments) {
  using namespace vitrify::run;
  try {
    parse_and_execute(count, arguments);
    if (std::fflush(stdout) != 0) {
      vitrify::fail(vitrify::ErrorKind::System, "cannot print: {}", std::strerror(errno));
    }
    return Success;
  } catch (const UsageError& error) {
    return complain(error.what(), BadUsage);
  } catch (const vitrify::Error& error) {
    return complain(error.what(), status_of(error.kind()));
  } catch (const std::bad_alloc&) {
    return complain("out of memory", Failure);
  } catch (const std::exception& error) {
    return complain(error.what(), Failure);
  }
}

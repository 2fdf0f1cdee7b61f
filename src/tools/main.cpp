// The command line of vitrify-run. No other file includes CLI11, which is slow to compile.

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <new>
#include <span>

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

void add_placement(CLI::App* app, int& threads, std::string& device) {
  app->add_option("-d,--device", device, "cpu, which is the default, cuda, or a GPU such as cuda:1")
      ->type_name("NAME");
  app->add_option("-t,--threads", threads, "By default, as many as the process may use")
      ->check(CLI::Range(1, most_threads).description(""))
      ->type_name("N");
}

void add_call(CLI::App* app, CallArguments& call) {
  add_program(app, call.program);
  app->add_option("inputs", call.inputs, "See below")->type_name("[NAME=]FILE");
  app->add_option("--entry", call.entry, "Of a program that has several; by default the first")
      ->type_name("NAME");
  app->add_option("--text", call.texts,
                  "For a program that carries a tokenizer; repeat it for a batch")
      ->allow_extra_args(false)
      ->type_name("TEXT");
  app->add_option("--named-text", call.named_texts, "Another of its texts, such as negative_prompt")
      ->allow_extra_args(false)
      ->type_name("NAME TEXT");
  app->add_option("--seed", call.seed, "Of the random numbers that it draws")->type_name("N");
}

/// `literal` are the words after `--`.
void add_generate(CLI::App* app, std::span<char*> literal) {
  auto& command = command_of<GenerateCommand>(app);
  apps::Request& request = command.request;
  add_program(app, command.program);
  // A list would be read out of a prompt in brackets, so each is taken as it was typed.
  app->allow_extras();
  app->parse_complete_callback([app, literal, &request] {
    request.prompts = app->remaining();
    for (const std::string& word : request.prompts) {
      if (!word.starts_with('-')) continue;
      throw UsageError("there is no option " + word +
                       "; put -- before a prompt that starts with a dash");
    }
    request.prompts.insert(request.prompts.end(), literal.begin(), literal.end());
  });
  app->add_flag("--chat", request.is_chat, "Each prompt is a message to a model that chats");
  app->add_option("--samples", command.sound,
                  "In place of a prompt: float32 sound, as .npy or safetensors")
      ->type_name("FILE");
  app->add_option("--language", request.language,
                  "Of the sound, such as en; by default the model decides")
      ->type_name("CODE");
  app->add_option("-n,--max-tokens", request.max_tokens, "The most to write")->type_name("N");
  app->add_option("--stop", request.stop, "End before this; it may be repeated")
      ->allow_extra_args(false)
      ->type_name("TEXT");
  app->add_option("--temperature", request.temperature, "With 0, take the likeliest token")
      ->type_name("X");
  app->add_option("--top-k", request.top_k, "Sample among so many tokens")->type_name("N");
  app->add_option("--top-p", request.top_p, "Sample among the tokens that make up this probability")
      ->type_name("X");
  app->add_option("--repetition-penalty", request.repetition_penalty,
                  "Above 1, make repeats less likely")
      ->type_name("X");
  app->add_option("--seed", request.seed, "Of the sampling")->type_name("N");
  add_placement(app, request.threads, command.device);
  app->add_flag("--json", command.as_json, "Print a line of JSON for each token");
  app->footer(R"(Each further word is a prompt. What is left out is as the model's own settings say.

Examples:
  vitrify-run generate smol.vitrify "Once upon a time" -n 64
  vitrify-run generate whisper.vitrify --samples speech.npy)");
}

void add_run(CLI::App* app) {
  auto& command = command_of<RunCommand>(app);
  add_call(app, command);
  app->add_option("-o,--output", command.outputs, "See below; it may be repeated")
      ->allow_extra_args(false)
      ->type_name("[NAME=]FILE");
  add_placement(app, command.threads, command.device);
  app->footer(std::string(input_forms) + "\n\n" + output_forms);
}

void add_bench(CLI::App* app) {
  auto& command = command_of<BenchCommand>(app);
  add_call(app, command);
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
  add_placement(app, command.threads, command.device);
  app->add_flag("--json", command.as_json, "Print the figures as JSON, in seconds and bytes");
  app->footer(std::string(input_forms) +
              "\nThe others are made up, at the optimal shapes that suit those: random floats, or "
              "else ones.");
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
  add_placement(app, command.threads, command.device);
  app->footer("VITRIFY_CACHE_DIR says where the cache is. It fails unless the code was kept.");
}

void parse_and_execute(int count, char** arguments) {
  CLI::App app("Runs the programs that `vitrify export` saves.", "vitrify-run");
  add_run(app.add_subcommand("run", "Compute outputs from .npy or safetensors files"));
  std::span<char*> literal;
  if (count > 1 && std::string_view(arguments[1]) == "generate") {
    char** const end = arguments + count;
    char** const mark = std::find(arguments, end, std::string_view("--"));
    if (mark != end) literal = {mark + 1, end};
    count = static_cast<int>(mark - arguments);
  }
  add_generate(app.add_subcommand("generate", "Continue a prompt, answer it, or transcribe sound"),
               literal);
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

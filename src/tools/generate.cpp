#include <array>
#include <chrono>
#include <cstdio>
#include <future>

#include "arguments.h"
#include "commands.h"
#include "file/json.h"

namespace vitrify::run {
namespace {

using Clock = std::chrono::steady_clock;

void print_now(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

std::string as_json(const apps::Piece& piece, Clock::time_point start) {
  constexpr std::array ends{"", "token", "stop", "length"};
  file::Json line{{"row", piece.row},
                  {"token", piece.token},
                  {"text", piece.text},
                  {"seconds", std::chrono::duration<double>(Clock::now() - start).count()}};
  if (piece.end != apps::Piece::End::None) line["end"] = ends.at(static_cast<size_t>(piece.end));
  return file::print_json(line) + '\n';
}

}  // namespace

void execute(const GenerateCommand& command) {
  const Clock::time_point start = Clock::now();
  apps::Request request = command.request;
  std::optional<file::Array> sound;
  if (!command.sound.empty()) {
    const std::array port{deploy::Port{"samples"}};
    sound = read_inputs(std::array{"samples=" + command.sound}, port).front();
    request.samples = sound.value().view();
  }
  // The tokenizer takes longer to read than all the rest.
  std::future<apps::Application> reading;
  file::Archive archive = deploy::open(command.program, [&](const auto& files) {
    reading = std::async(std::launch::async, [files] { return apps::Application(files); });
  });
  const bool may_generate = std::ranges::count(archive.entries, "prompt", &file::Entry::name) > 0;
  deploy::Model model(std::move(archive), request.threads, command.device,
                      /*is_lazy=*/!may_generate);
  const apps::Application application = reading.get();

  // The first row is printed as it comes, and the others after it.
  std::vector<std::string> later;
  apps::Generation generation(model, application, request);
  for (std::vector<apps::Piece> pieces; !(pieces = generation.next()).empty();) {
    later.resize(std::max(later.size(), pieces.size()));
    for (const apps::Piece& piece : pieces) {
      if (command.as_json || piece.row == 0) {
        print_now(command.as_json ? as_json(piece, start) : piece.text);
      } else {
        later[piece.row] += piece.text;
      }
    }
  }
  for (const std::string& text : later) {
    if (!command.as_json) print_now(text + '\n');
  }
}

}  // namespace vitrify::run

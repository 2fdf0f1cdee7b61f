#include "apps/generation.h"

#include "errors.h"
#include "program.h"

using namespace vitrify;
using api::guard;
using api::non_null;

namespace {

std::vector<std::string> read_texts(const char* const* texts, size_t count, const char* name) {
  std::vector<std::string> all;
  while (all.size() < count) all.emplace_back(non_null(non_null(texts, name)[all.size()], name));
  return all;
}

template <typename T>
std::optional<T> unless_negative(T number) {
  return number < 0 ? std::nullopt : std::optional(number);
}

apps::Request read_request(const vitrify_request& given, int threads) {
  api::check_size(&given, given.size, sizeof given, "REQUEST");
  apps::Request request{.prompts = read_texts(given.prompts, given.prompt_count, "prompts"),
                        .is_chat = given.is_chat != 0,
                        .max_tokens = unless_negative(given.max_tokens),
                        .temperature = unless_negative(given.temperature),
                        .top_k = unless_negative(given.top_k),
                        .top_p = unless_negative(given.top_p),
                        .repetition_penalty = unless_negative(given.repetition_penalty),
                        .seed = unless_negative(given.seed),
                        .stop = read_texts(given.stops, given.stop_count, "stops"),
                        .threads = threads};
  if (given.samples != nullptr) request.samples = api::view_of(*given.samples, "input", "samples");
  if (given.language != nullptr) request.language = given.language;
  return request;
}

}  // namespace

struct vitrify_generation {
  vitrify_generation(const vitrify_program& program, const apps::Request& request)
      : application(program.application),
        model(program.model),
        generation(*model, *application, request) {}

  std::shared_ptr<const apps::Application> application;
  std::shared_ptr<deploy::Model> model;
  apps::Generation generation;
  std::vector<apps::Piece> pieces;  ///< Of the latest step.
  size_t given = 0;
  vitrify_piece current{};
};

vitrify_error* vitrify_generate(const vitrify_program* program, const vitrify_request* request,
                                const vitrify_options* options, vitrify_generation** generation) {
  return guard([&] {
    *non_null(generation, "generation") = nullptr;
    const int threads = non_null(program, "program")->call_options(options).threads;
    *generation =
        new vitrify_generation(*program, read_request(*non_null(request, "request"), threads));
  });
}

vitrify_error* vitrify_next_piece(vitrify_generation* generation, const vitrify_piece** piece) {
  static_assert(static_cast<int>(apps::Piece::End::Token) == VITRIFY_ENDS_AT_TOKEN &&
                static_cast<int>(apps::Piece::End::Stop) == VITRIFY_ENDS_AT_STOP &&
                static_cast<int>(apps::Piece::End::Length) == VITRIFY_ENDS_AT_LENGTH);
  return guard([&] {
    *non_null(piece, "piece") = nullptr;
    vitrify_generation& own = *non_null(generation, "generation");
    if (own.given == own.pieces.size()) {
      own.pieces = own.generation.next();
      own.given = 0;
    }
    if (own.pieces.empty()) return;
    const auto& [row, token, text, end] = own.pieces[own.given++];
    own.current = {row, token, text.c_str(), text.size(), static_cast<int32_t>(end)};
    *piece = &own.current;
  });
}

void vitrify_generation_free(vitrify_generation* generation) { delete generation; }

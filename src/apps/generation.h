#pragma once

#include <optional>
#include <string>
#include <vector>

#include "apps/application.h"
#include "text/stream_decoder.h"

namespace vitrify::apps {

/// What is left out is as the program says.
struct Request {
  std::vector<std::string> prompts;
  /// In place of prompts, for a model of speech: a row of float32 samples for each recording.
  std::optional<file::View> samples;
  bool is_chat = false;  ///< Whether each prompt is a user's message to a model that chats.
  std::optional<std::string> language;
  std::optional<int64_t> max_tokens;
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p;
  std::optional<double> repetition_penalty;
  std::optional<uint64_t> seed;
  std::vector<std::string> stop;  ///< A row ends before the first of these that it writes.
  int threads = 0;
};

/// One token of one row.
struct Piece {
  enum class End : uint8_t { None, Token, Stop, Length };

  int64_t row;
  int64_t token;
  /// What it adds to the row's text. That may wait for a later token, so that it is whole
  /// characters, and no part of a stop.
  std::string text;
  End end = End::None;  ///< Why the row has no more.
};

/// The answers to one request, token by token. It has a KV cache of its own, so any number may use
/// one model at once. The model and the application must outlive it.
class Generation {
 public:
  /// Checks the request, and runs the encoder if there is one.
  Generation(deploy::Model& model, const Application& application, const Request& request);

  /// A piece for each row that has not ended. None once all have.
  std::vector<Piece> next(std::vector<runtime::StepTime>* times = nullptr);

 private:
  struct Row {
    std::vector<int64_t> tokens;  ///< Without padding.
    size_t written = 0;           ///< How many of them are the answer.
    text::StreamDecoder decoder;
    std::string held;  ///< What may be the start of a stop.
    bool has_ended = false;
  };

  text::Batch read_prompts(const Request& request, bool pads_on_the_left);
  void encode(const Request& request);
  void allocate_cache(int64_t length);
  void start_decoder(const std::optional<std::string>& language);
  /// Has the decoder read the positions that it has not, and gives the scores of the next.
  file::Array read_on(std::vector<runtime::StepTime>* times = nullptr);
  std::vector<file::Array> call(deploy::CallOptions options);
  void append(const std::vector<int64_t>& column);
  Piece finish_token(int64_t number, int64_t token);

  deploy::Model& model_;
  const GenerationConfig& config_;
  Sampling sampling_;
  std::vector<std::string> stop_;
  int threads_;
  int64_t max_tokens_;
  std::mt19937_64 random_;
  std::vector<Row> rows_;
  // What the decoder reads, padded on the left, by position and then by row.
  std::vector<int64_t> tokens_;
  std::vector<int64_t> mask_;
  int64_t positions_read_ = 0;
  deploy::Arrays tensors_;  ///< All that the entries take, by name.
};

}  // namespace vitrify::apps

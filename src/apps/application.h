#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "apps/sampling.h"
#include "deploy/encoding.h"
#include "deploy/model.h"
#include "text/tokenizer.h"

/// What a program's file `application.json` says: which inputs are made from text, and how to
/// generate. docs/file-format.md specifies it. Nothing here knows a model or a library.
namespace vitrify::apps {

/// One text of a call, and the inputs that a tokenizer makes of it.
struct TextInput {
  std::string name;
  std::optional<std::string> otherwise;  ///< What a call that leaves it out gets.
  std::string prefix;
  std::shared_ptr<const text::Tokenizer> tokenizer;
  std::string tokens;
  std::optional<std::string> mask;
};

struct GenerationConfig {
  std::shared_ptr<const text::Tokenizer> tokenizer;
  /// What a decoder reads first. At a position with none, it picks one of the languages.
  std::vector<std::optional<int64_t>> start;
  std::map<std::string, int64_t> languages;
  std::vector<int64_t> ends;
  int64_t filler = 0;
  /// What goes before and after a user's message, if the model has been taught to chat.
  std::optional<std::pair<std::string, std::string>> chat;
  int64_t max_tokens = 0;
  int64_t context = 0;  ///< The positions that the decoder can hold, and an encoder of text read.
  Sampling sampling;
};

/// By the names of a call's texts. A single one stands for every row.
using Texts = std::map<std::string, std::vector<std::string>>;

class Application {
 public:
  /// Without that file it has neither texts nor generation. Throws `BadFile`.
  explicit Application(const std::map<std::string, file::Bytes>& files);

  /// In their order, each once.
  std::vector<std::string> text_names() const;
  /// Throws if there is none.
  const std::string& first_text() const;
  /// The inputs that they make, by name.
  deploy::Arrays tokenize(const Texts& texts) const;

  bool generates() const { return generation_.has_value(); }
  /// Throws if the program does not generate.
  const GenerationConfig& generation() const;

 private:
  std::vector<TextInput> texts_;
  std::optional<GenerationConfig> generation_;
};

/// An int64 matrix.
file::Array as_matrix(const std::vector<int64_t>& elements, int64_t rows);

}  // namespace vitrify::apps

#include "apps/application.h"

#include <algorithm>

#include "base/text.h"
#include "file/json.h"

namespace vitrify::apps {
namespace {

using file::as_integer;
using file::as_list;
using file::as_text;
using file::Json;
using file::member;

constexpr const char* description_file = "application.json";

const Json* find(const Json& json, const char* key) {
  const auto& members = file::as_object(json);
  const auto found = members.find(key);
  return found == members.end() || found->second.is_null() ? nullptr : &found->second;
}

std::optional<std::string> optional_text(const Json& json, const char* key) {
  const Json* text = find(json, key);
  return text != nullptr ? std::optional(as_text(*text)) : std::nullopt;
}

int64_t as_token(const Json& json) { return as_integer(json, 0, INT32_MAX); }

std::vector<int64_t> read_tokens(const Json& json, const char* key) {
  std::vector<int64_t> tokens;
  if (const Json* list = find(json, key))
    std::ranges::transform(as_list(*list), std::back_inserter(tokens), as_token);
  return tokens;
}

Sampling read_sampling(const Json& json) {
  Sampling sampling{.suppressed = read_tokens(json, "suppressed"),
                    .suppressed_at_first = read_tokens(json, "suppressed_at_first")};
  const auto read_real = [&](const char* key, double& number) {
    const Json* given = find(json, key);
    file::require_of_file(given == nullptr || given->is_number(), "{} is not a number", key);
    if (given != nullptr) number = given->get<double>();
  };
  read_real("temperature", sampling.temperature);
  read_real("top_p", sampling.top_p);
  read_real("repetition_penalty", sampling.repetition_penalty);
  if (const Json* count = find(json, "top_k")) sampling.top_k = as_integer(*count);
  if (const Json* size = find(json, "no_repeat_ngram_size"))
    sampling.no_repeat_ngram_size = as_integer(*size, 0);
  sampling.check();
  return sampling;
}

GenerationConfig read_generation(const Json& json) {
  GenerationConfig config{.ends = read_tokens(json, "ends"),
                          .filler = as_token(member(json, "filler")),
                          .max_tokens = as_integer(member(json, "max_tokens"), 1),
                          .context = as_integer(member(json, "context"), 1, INT32_MAX),
                          .sampling = read_sampling(json)};
  if (const Json* languages = find(json, "languages")) {
    for (const auto& [name, token] : file::as_object(*languages))
      config.languages[name] = as_token(token);
  }
  if (const Json* start = find(json, "start")) {
    for (const Json& token : as_list(*start)) {
      file::require_of_file(!token.is_null() || !(config.start.empty() || config.languages.empty()),
                            "the decoder cannot pick a language");
      config.start.push_back(token.is_null() ? std::nullopt : std::optional(as_token(token)));
    }
  }
  if (const Json* chat = find(json, "chat")) {
    config.chat = {as_text(member(*chat, "before")), as_text(member(*chat, "after"))};
  }
  return config;
}

}  // namespace

Application::Application(const std::map<std::string, file::Bytes>& files) {
  if (!files.contains(description_file)) return;
  std::map<std::string, std::shared_ptr<const text::Tokenizer>> tokenizers;
  const auto tokenizer_of = [&](const Json& user) {
    const std::string& name = as_text(member(user, "tokenizer"));
    file::require_of_file(files.contains(name), "the file {} is missing", file::in_quotes(name));
    const auto read = [&] {
      return std::make_shared<const text::Tokenizer>(files.at(name).text());
    };
    auto& known = tokenizers[name];
    if (!known)
      known = file::within([&] { return "the tokenizer " + file::in_quotes(name); }, read);
    return known;
  };
  const auto read = [&] {
    const Json json = file::parse_json(files.at(description_file).text());
    if (const Json* texts = find(json, "texts")) {
      for (const Json& each : as_list(*texts)) {
        texts_.push_back({as_text(member(each, "name")), optional_text(each, "default"),
                          optional_text(each, "prefix").value_or(""), tokenizer_of(each),
                          as_text(member(each, "tokens")), optional_text(each, "mask")});
      }
    }
    if (const Json* generation = find(json, "generation")) {
      generation_.emplace(read_generation(*generation)).tokenizer = tokenizer_of(*generation);
    }
  };
  file::within([] { return description_file; }, read);
}

std::vector<std::string> Application::text_names() const {
  std::vector<std::string> names;
  for (const TextInput& input : texts_) {
    if (std::ranges::count(names, input.name) == 0) names.push_back(input.name);
  }
  return names;
}

const std::string& Application::first_text() const {
  require(!texts_.empty(), "the program takes no text, as it carries no tokenizer for its inputs");
  return texts_.front().name;
}

deploy::Arrays Application::tokenize(const Texts& texts) const {
  first_text();
  const std::vector<std::string> names = text_names();
  size_t rows = 1;
  for (const auto& [name, all] : texts) {
    require(std::ranges::count(names, name) > 0, "the program has no text '{}': it has {}", name,
            join(names, ", ", std::identity()));
    require(!all.empty(), "the list of texts for '{}' is empty", name);
    rows = std::max(rows, all.size());
  }
  deploy::Arrays arrays;
  for (const TextInput& input : texts_) {
    require(texts.contains(input.name) || input.otherwise, "the text '{}' is missing", input.name);
    std::vector<std::string> own =
        texts.contains(input.name) ? texts.at(input.name) : std::vector{input.otherwise.value()};
    require(own.size() == rows || own.size() == 1, "'{}' has {} texts, and another has {}",
            input.name, own.size(), rows);
    own.resize(rows, std::string(own.front()));
    for (std::string& text : own) text.insert(0, input.prefix);
    const text::Batch batch = input.tokenizer->encode_all(own);
    arrays[input.tokens] = as_matrix(batch.tokens, std::ssize(own));
    if (input.mask) arrays[*input.mask] = as_matrix(batch.mask, std::ssize(own));
  }
  return arrays;
}

const GenerationConfig& Application::generation() const {
  if (!generation_) {
    fail(ErrorKind::Invalid,
         "the program does not generate; `vitrify export` of a language model gives one that does");
  }
  return *generation_;
}

file::Array as_matrix(const std::vector<int64_t>& elements, int64_t rows) {
  const std::span bytes = std::as_bytes(std::span(elements));
  return {DType::I64,
          {rows, std::ssize(elements) / rows},
          file::Bytes::fill(bytes.size(), [&](std::byte* to) { std::ranges::copy(bytes, to); })};
}

}  // namespace vitrify::apps

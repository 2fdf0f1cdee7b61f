#include "text/tokenizer.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "text/components.h"

namespace vitrify::text {
namespace {

using file::as_integer;
using file::as_list;
using file::as_text;
using file::member;

/// Far beyond any model's context.
constexpr int64_t longest_padding = 1 << 24;

int64_t as_token(const Json& json) { return as_integer(json, 0, INT32_MAX); }

/// Tokens that are found in the text before it is split into words.
class AddedTokens {
 public:
  struct Token {
    std::string text;
    int64_t id;
    bool strips_left;
    bool strips_right;
    bool is_word;
  };

  void add(Token token) {
    if (token.text.empty()) return;
    std::vector<Token>& alike = by_first_byte_[static_cast<uint8_t>(token.text[0])];
    const auto is_shorter = [&](const Token& other) {
      return other.text.size() < token.text.size();
    };
    const auto place = std::ranges::find_if(alike, is_shorter);
    alike.insert(place, std::move(token));
  }

  /// Appends the tokens that it finds, and has `between` append those of the rest.
  void encode(std::string_view text, Tokens& tokens,
              const std::function<void(std::string_view, bool is_first)>& between) const {
    size_t done = 0;
    for (size_t at = 0; at < text.size();) {
      const Token* token = find(text, at);
      if (token == nullptr) {
        ++at;
        continue;
      }
      std::string_view before = text.substr(done, at - done);
      while (token->strips_left && is(space_, last_of(before)))
        before.remove_suffix(last_of(before).size());
      if (!before.empty()) between(before, done == 0);
      tokens.push_back(token->id);
      at += token->text.size();
      while (token->strips_right && is(space_, first_of(text.substr(at))))
        at += first_length(text.substr(at));
      done = at;
    }
    if (done < text.size()) between(text.substr(done), done == 0);
  }

 private:
  static std::string_view first_of(std::string_view text) {
    return text.empty() ? text : text.substr(0, first_length(text));
  }
  static std::string_view last_of(std::string_view text) {
    size_t start = text.empty() ? 0 : text.size() - 1;
    while (start > 0 && (static_cast<uint8_t>(text[start]) & 0xc0) == 0x80) --start;
    return text.substr(start);
  }
  static bool is(const Pattern& kind, std::string_view character) {
    return !character.empty() && kind.parts(character).front().matches;
  }

  /// The longest.
  const Token* find(std::string_view text, size_t at) const {
    for (const Token& token : by_first_byte_[static_cast<uint8_t>(text[at])]) {
      if (!text.substr(at).starts_with(token.text)) continue;
      const bool is_within_word =
          token.is_word && (is(letter_, last_of(text.substr(0, at))) ||
                            is(letter_, first_of(text.substr(at + token.text.size()))));
      if (!is_within_word) return &token;
    }
    return nullptr;
  }

  std::array<std::vector<Token>, 256> by_first_byte_;
  Pattern space_{R"(\s)"};
  Pattern letter_{R"(\w)"};
};

/// The tokens that go around one text.
struct Frame {
  Tokens before;
  Tokens after;

  void read(const Json& json) {
    if (json.is_null() || kind_of(json) == "ByteLevel") return;
    const std::string& kind = kind_of(json);
    if (kind == "Sequence") {
      for (const Json& step : as_list(member(json, "processors"))) read(step);
    } else if (kind == "BertProcessing" || kind == "RobertaProcessing") {
      const auto token = [&](const char* key) {
        file::require_of_file(as_list(member(json, key)).size() == 2,
                              "a special token has no number");
        return as_token(json[key][1]);
      };
      before.push_back(token("cls"));
      after.push_back(token("sep"));
    } else if (kind == "TemplateProcessing") {
      read_template(json);
    } else {
      refuse_kind("post-processor", json);
    }
  }

  void read_template(const Json& json) {
    Tokens* side = &before;
    for (const Json& item : as_list(member(json, "single"))) {
      if (item.contains("Sequence")) {
        side = &after;
        continue;
      }
      const std::string& name = as_text(member(member(item, "SpecialToken"), "id"));
      const Json& special = member(member(json, "special_tokens"), name.c_str());
      for (const Json& id : as_list(member(special, "ids"))) side->push_back(as_token(id));
    }
  }
};

bool is_on_the_left(const Json& json) { return text_or_empty(json, "direction") == "Left"; }

}  // namespace

Batch pad(std::span<const Tokens> rows, int64_t filler, bool on_the_left, int64_t least) {
  Batch batch{least};
  for (const Tokens& row : rows) batch.length = std::max<int64_t>(batch.length, std::ssize(row));
  batch.tokens.assign(rows.size() * batch.length, filler);
  batch.mask.assign(batch.tokens.size(), 0);
  for (int64_t start = 0; const Tokens& row : rows) {
    const int64_t first = start + (on_the_left ? batch.length - std::ssize(row) : 0);
    std::ranges::copy(row, batch.tokens.begin() + first);
    std::fill_n(batch.mask.begin() + first, row.size(), 1);
    start += batch.length;
  }
  return batch;
}

struct Tokenizer::Steps {
  explicit Steps(const Json& json)
      : normalizer(read_normalizer(member(json, "normalizer"))),
        splitter(read_splitter(member(json, "pre_tokenizer"))),
        vocabulary(read_vocabulary(member(json, "model"))),
        model(read_model(member(json, "model"), vocabulary)),
        decoder(read_decoder(member(json, "decoder"))) {
    frame.read(member(json, "post_processor"));
    pieces.reserve(vocabulary.size());
    for (const auto& [piece, id] : vocabulary) pieces[id] = piece;
    for (const Json& token : as_list(member(json, "added_tokens"))) read_added(token);
    if (const Json& cut = member(json, "truncation"); !cut.is_null()) {
      longest =
          as_integer(member(cut, "max_length"), std::ssize(frame.before) + std::ssize(frame.after));
      cuts_on_the_left = is_on_the_left(cut);
    }
    if (const Json& padding = member(json, "padding"); !padding.is_null()) {
      const Json& strategy = member(padding, "strategy");
      if (strategy.contains("Fixed")) shortest = as_integer(strategy["Fixed"], 0, longest_padding);
      filler = as_token(member(padding, "pad_id"));
      pads_on_the_left = is_on_the_left(padding);
    }
  }

  void read_added(const Json& token) {
    const std::string& content = as_text(member(token, "content"));
    const int64_t id = as_token(member(token, "id"));
    const bool is_normalized = flag(token, "normalized");
    (is_normalized ? normalized_tokens : raw_tokens)
        .add({is_normalized ? normalizer(content) : content, id, flag(token, "lstrip"),
              flag(token, "rstrip"), flag(token, "single_word")});
    pieces[id] = content;
    if (flag(token, "special")) pieces.erase(id);
  }

  Normalizer normalizer;
  Splitter splitter;
  Vocabulary vocabulary;
  Model model;
  Decoder decoder;
  Frame frame;
  AddedTokens raw_tokens;
  AddedTokens normalized_tokens;
  std::unordered_map<int64_t, std::string> pieces;  ///< All but the special ones.
  int64_t longest = INT64_MAX;
  int64_t shortest = 0;
  int64_t filler = 0;
  bool cuts_on_the_left = false;
  bool pads_on_the_left = false;
};

Tokenizer::Tokenizer(std::string_view json)
    : steps_(std::make_unique<const Steps>(file::parse_json(json))) {}

Tokenizer::~Tokenizer() = default;

Tokens Tokenizer::encode(std::string_view text, bool is_framed) const {
  require(is_utf8(text), "a text is not valid UTF-8");
  const Steps& steps = *steps_;
  Tokens tokens;
  steps.raw_tokens.encode(text, tokens, [&](std::string_view raw, bool starts_text) {
    steps.normalized_tokens.encode(
        steps.normalizer(raw), tokens, [&](std::string_view piece, bool is_first) {
          for (const std::string& word :
               steps.splitter(std::string(piece), starts_text && is_first)) {
            steps.model(word, tokens);
          }
        });
  });
  const Frame frame = is_framed ? steps.frame : Frame();
  const int64_t excess =
      std::ssize(tokens) + std::ssize(frame.before) + std::ssize(frame.after) - steps.longest;
  if (excess > 0) {
    const auto first = steps.cuts_on_the_left ? tokens.begin() : tokens.end() - excess;
    tokens.erase(first, first + excess);
  }
  tokens.insert(tokens.begin(), frame.before.begin(), frame.before.end());
  tokens.insert(tokens.end(), frame.after.begin(), frame.after.end());
  return tokens;
}

Batch Tokenizer::encode_all(std::span<const std::string> texts) const {
  std::vector<Tokens> rows;
  for (const std::string& text : texts) rows.push_back(encode(text));
  return pad(rows, steps_->filler, steps_->pads_on_the_left, steps_->shortest);
}

std::string Tokenizer::decode(std::span<const int64_t> tokens) const {
  Words pieces;
  for (const int64_t token : tokens) {
    const auto found = steps_->pieces.find(token);
    if (found != steps_->pieces.end()) pieces.push_back(found->second);
  }
  return join(steps_->decoder(std::move(pieces)), "", std::identity());
}

}  // namespace vitrify::text

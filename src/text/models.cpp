// From a word to its tokens: byte-pair encoding, WordPiece and Unigram.

#include <algorithm>
#include <limits>
#include <optional>
#include <queue>

#include "text/components.h"

namespace vitrify::text {
namespace {

using file::as_list;
using file::as_text;
using file::member;
using file::require_of_file;

std::optional<int64_t> find(const Vocabulary& vocabulary, const std::string& piece) {
  const auto found = vocabulary.find(piece);
  return found == vocabulary.end() ? std::nullopt : std::optional(found->second);
}

/// Appends a token for each byte, if the vocabulary has them all.
bool add_bytes(const Vocabulary& vocabulary, std::string_view piece, Tokens& tokens) {
  Tokens own;
  for (const uint8_t byte : piece) {
    const std::optional<int64_t> token = find(vocabulary, fmt::format("<0x{:02X}>", byte));
    if (!token) return false;
    own.push_back(*token);
  }
  tokens.insert(tokens.end(), own.begin(), own.end());
  return true;
}

class BytePairs {
 public:
  BytePairs(const Json& json, const Vocabulary& vocabulary)
      : vocabulary_(vocabulary),
        prefix_(text_or_empty(json, "continuing_subword_prefix")),
        suffix_(text_or_empty(json, "end_of_word_suffix")),
        unknown_(find(vocabulary, text_or_empty(json, "unk_token"))),
        fuses_unknown_(flag(json, "fuse_unk")),
        has_bytes_(flag(json, "byte_fallback")),
        takes_whole_words_(flag(json, "ignore_merges")) {
    const Json::array_t& merges = as_list(member(json, "merges"));
    merges_.reserve(merges.size());
    for (int64_t rank = 0; const Json& merge : merges) {
      const auto [left, right] = sides(merge);
      const auto id = [&](const std::string& piece) {
        const std::optional<int64_t> token = find(vocabulary, piece);
        if (!token) fail(ErrorKind::BadFile, "a merge needs the token {}", file::in_quotes(piece));
        return *token;
      };
      merges_[key(id(left), id(right))] = {
          rank++, id(left + right.substr(std::min(prefix_.size(), right.size())))};
    }
  }

  void operator()(const std::string& word, Tokens& tokens) const {
    const std::optional<int64_t> whole =
        takes_whole_words_ ? find(vocabulary_, word) : std::nullopt;
    std::ranges::copy(whole ? Tokens{*whole} : merged(letters(word)), std::back_inserter(tokens));
  }

 private:
  struct Merge {
    int64_t rank;
    int64_t token;
  };
  static constexpr int64_t gone = -1;

  static uint64_t key(int64_t left, int64_t right) {
    return static_cast<uint64_t>(left) << 32 | static_cast<uint64_t>(right);
  }

  static std::pair<std::string, std::string> sides(const Json& merge) {
    if (merge.is_array() && merge.size() == 2) return {as_text(merge[0]), as_text(merge[1])};
    const std::string& both = as_text(merge);
    const size_t space = both.find(' ');
    require_of_file(space != std::string::npos, "a merge has no two sides");
    return {both.substr(0, space), both.substr(space + 1)};
  }

  Tokens letters(const std::string& word) const {
    Tokens tokens;
    const std::vector<std::string_view> all = characters(word);
    bool follows_unknown = false;
    for (size_t i = 0; i < all.size(); ++i) {
      const std::string piece =
          (i > 0 ? prefix_ : "") + std::string(all[i]) + (i + 1 == all.size() ? suffix_ : "");
      const std::optional<int64_t> token = find(vocabulary_, piece);
      if (token) tokens.push_back(*token);
      const bool is_unknown = !token && !(has_bytes_ && add_bytes(vocabulary_, piece, tokens));
      if (is_unknown && unknown_ && !(fuses_unknown_ && follows_unknown))
        tokens.push_back(*unknown_);
      follows_unknown = is_unknown;
    }
    return tokens;
  }

  /// The pair of the lowest rank merges first, and of equals the leftmost.
  Tokens merged(Tokens tokens) const {
    const auto count = std::ssize(tokens);
    Tokens previous;
    Tokens next;
    for (int64_t i = 0; i < count; ++i) {
      previous.push_back(i - 1);
      next.push_back(i + 1);
    }
    const auto merge_at = [&](int64_t i) -> const Merge* {
      if (i < 0 || tokens[i] == gone || next[i] == count) return nullptr;
      const auto found = merges_.find(key(tokens[i], tokens[next[i]]));
      return found == merges_.end() ? nullptr : &found->second;
    };
    using Candidate = std::pair<int64_t, int64_t>;
    std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
    const auto offer = [&](int64_t i) {
      if (const Merge* merge = merge_at(i)) candidates.emplace(merge->rank, i);
    };
    for (int64_t i = 0; i < count; ++i) offer(i);
    while (!candidates.empty()) {
      const auto [rank, i] = candidates.top();
      candidates.pop();
      const Merge* merge = merge_at(i);
      if (merge == nullptr || merge->rank != rank) continue;
      tokens[i] = merge->token;
      tokens[next[i]] = gone;
      next[i] = next[next[i]];
      if (next[i] < count) previous[next[i]] = i;
      offer(previous[i]);
      offer(i);
    }
    std::erase(tokens, gone);
    return tokens;
  }

  const Vocabulary& vocabulary_;
  std::string prefix_;
  std::string suffix_;
  std::optional<int64_t> unknown_;
  bool fuses_unknown_;
  bool has_bytes_;
  bool takes_whole_words_;
  std::unordered_map<uint64_t, Merge> merges_;
};

/// Takes the longest piece that fits, again and again.
Model read_word_piece(const Json& json, const Vocabulary& vocabulary) {
  const std::optional<int64_t> unknown = find(vocabulary, text_or_empty(json, "unk_token"));
  require_of_file(unknown.has_value(), "it has no token for unknown words");
  return
      [&vocabulary, unknown = *unknown, prefix = text_or_empty(json, "continuing_subword_prefix"),
       longest = file::as_integer(member(json, "max_input_chars_per_word"))](
          const std::string& word, Tokens& tokens) {
        if (std::ssize(characters(word)) > longest) return tokens.push_back(unknown);
        const size_t first = tokens.size();
        for (size_t start = 0, end = word.size(); start < word.size();) {
          if (end == start) {
            tokens.resize(first);
            return tokens.push_back(unknown);
          }
          const auto token =
              find(vocabulary, (start > 0 ? prefix : "") + word.substr(start, end - start));
          if (token) tokens.push_back(*token);
          start = token ? end : start;
          end = token ? word.size() : end - 1;
        }
      };
}

/// Takes the pieces whose scores have the greatest sum.
class Unigram {
 public:
  Unigram(const Json& json, const Vocabulary& vocabulary)
      : vocabulary_(vocabulary), has_bytes_(flag(json, "byte_fallback")) {
    for (const Json& piece : as_list(member(json, "vocab"))) {
      require_of_file(piece[1].is_number(), "a piece has no score");
      scores_.push_back(piece[1].get<double>());
      longest_ = std::max(longest_, as_text(piece[0]).size());
    }
    unknown_ = file::as_integer(member(json, "unk_id"), 0, std::ssize(scores_) - 1);
    constexpr double unknown_penalty = 10;
    unknown_score_ = std::ranges::min(scores_) - unknown_penalty;
  }

  void operator()(const std::string& word, Tokens& tokens) const {
    const std::vector<Way> best = search(word);
    Tokens reversed;
    for (size_t end = word.size(); end > 0;) {
      size_t start = best[end].start;
      const bool is_unknown = best[end].token == unknown_;
      while (is_unknown && start > 0 && best[start].token == unknown_) start = best[start].start;
      Tokens own;
      if (!is_unknown || !has_bytes_ ||
          !add_bytes(vocabulary_, word.substr(start, end - start), own)) {
        own = {best[end].token};
      }
      reversed.insert(reversed.end(), own.rbegin(), own.rend());
      end = start;
    }
    tokens.insert(tokens.end(), reversed.rbegin(), reversed.rend());
  }

 private:
  /// The best way to some byte of a word, by its last piece.
  struct Way {
    double score = 0;
    size_t start = 0;
    int64_t token = -1;
  };

  std::vector<Way> search(const std::string& word) const {
    std::vector<Way> best(word.size() + 1);
    for (size_t start = 0, letter = 0; start < word.size(); start += letter) {
      letter = first_length(std::string_view(word).substr(start));
      const auto offer = [&](size_t length, int64_t token, double score) {
        Way& way = best[start + length];
        if (way.token < 0 || best[start].score + score > way.score)
          way = {best[start].score + score, start, token};
      };
      for (size_t length = letter;
           length <= std::min(std::max(longest_, letter), word.size() - start); ++length) {
        if (const std::optional<int64_t> token = find(vocabulary_, word.substr(start, length))) {
          offer(length, *token, scores_[*token]);
        } else if (length == letter) {
          offer(length, unknown_, unknown_score_);
        }
      }
    }
    return best;
  }

  const Vocabulary& vocabulary_;
  bool has_bytes_;
  std::vector<double> scores_;
  size_t longest_ = 0;
  int64_t unknown_ = 0;
  double unknown_score_ = 0;
};

}  // namespace

Vocabulary read_vocabulary(const Json& model) {
  const Json& pieces = member(model, "vocab");
  Vocabulary vocabulary(pieces.size());
  if (kind_of(model) == "Unigram") {
    for (int64_t id = 0; const Json& piece : as_list(pieces)) {
      require_of_file(as_list(piece).size() == 2, "a piece has no score");
      vocabulary[as_text(piece[0])] = id++;
    }
  } else {
    for (const auto& [piece, id] : file::as_object(pieces))
      vocabulary[piece] = file::as_integer(id, 0, INT32_MAX);
  }
  return vocabulary;
}

Model read_model(const Json& json, const Vocabulary& vocabulary) {
  if (kind_of(json) == "BPE") return BytePairs(json, vocabulary);
  if (kind_of(json) == "WordPiece") return read_word_piece(json, vocabulary);
  if (kind_of(json) != "Unigram") refuse_kind("model", json);
  return Unigram(json, vocabulary);
}

}  // namespace vitrify::text

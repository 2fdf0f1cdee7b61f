#include <algorithm>
#include <array>

#include "text/components.h"

namespace vitrify::text {
namespace {

using file::as_text;
using file::member;

/// What becomes of the matches of a pattern.
enum class Matches : uint8_t { Removed, Isolated, MergedWithPrevious, MergedWithNext, Contiguous };

constexpr const char* punctuation = R"([\p{P}!-/:-@\[-`{-~])";

Matches read_behavior(const Json& json) {
  constexpr std::array<std::string_view, 5> names{"Removed", "Isolated", "MergedWithPrevious",
                                                  "MergedWithNext", "Contiguous"};
  if (!json.contains("behavior")) return Matches::Isolated;
  const auto* found = std::ranges::find(names, as_text(json["behavior"]));
  file::require_of_file(found != names.end(), "a way of splitting is not known");
  return static_cast<Matches>(found - names.begin());
}

Splitter splitting(Pattern pattern, Matches behavior, bool inverts = false) {
  return [=, pattern = std::move(pattern)](const std::string& piece, bool /*is_first*/) {
    Words words;
    bool follows_match = false;
    for (const auto& [text, found] : pattern.parts(piece)) {
      const bool matches = found != inverts;
      const bool joins = (behavior == Matches::MergedWithPrevious && matches && !follows_match) ||
                         (behavior == Matches::MergedWithNext && !matches && follows_match) ||
                         (behavior == Matches::Contiguous && matches == follows_match);
      if (joins && !words.empty()) {
        words.back() += text;
      } else if (!matches || behavior != Matches::Removed) {
        words.emplace_back(text);
      }
      follows_match = matches;
    }
    return words;
  };
}

Splitter in_turn(std::vector<Splitter> steps) {
  return [steps = std::move(steps)](const std::string& piece, bool is_first) {
    Words words{piece};
    for (const Splitter& step : steps) {
      Words finer;
      for (const std::string& word : words) {
        std::ranges::move(step(word, is_first && &word == words.data()), std::back_inserter(finer));
      }
      words = std::move(finer);
    }
    return words;
  };
}

Splitter read_byte_level(const Json& json) {
  std::vector<Splitter> steps;
  if (flag(json, "add_prefix_space")) {
    steps.emplace_back([](const std::string& piece, bool /*is_first*/) {
      return Words{piece.starts_with(' ') ? piece : ' ' + piece};
    });
  }
  if (flag(json, "use_regex", true)) {
    steps.push_back(splitting(
        Pattern(R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)"),
        Matches::Isolated));
  }
  steps.emplace_back([](const std::string& piece, bool /*is_first*/) {
    std::string printable;
    for (const uint8_t byte : piece) printable += byte_characters()[byte];
    return Words{printable};
  });
  return in_turn(std::move(steps));
}

Splitter read_metaspace(const Json& json) {
  const std::string& mark = as_text(member(json, "replacement"));
  Splitter marking = [mark, scheme = prepend_scheme(json)](const std::string& piece,
                                                           bool is_first) {
    const std::string marked = replace_all(piece, " ", mark);
    const bool prepends = scheme == "always" || (scheme == "first" && is_first);
    return Words{prepends && !marked.starts_with(mark) ? mark + marked : marked};
  };
  if (!flag(json, "split", true)) return marking;
  return in_turn({marking, splitting(Pattern(mark, /*is_literal=*/true), Matches::MergedWithNext)});
}

}  // namespace

Splitter read_splitter(const Json& json) {
  if (json.is_null()) return in_turn({});
  const std::string& kind = kind_of(json);
  const auto at_spaces = [] { return splitting(Pattern(R"(\s+)"), Matches::Removed); };
  if (kind == "ByteLevel") return read_byte_level(json);
  if (kind == "Metaspace") return read_metaspace(json);
  if (kind == "Split")
    return splitting(read_pattern(json), read_behavior(json), flag(json, "invert"));
  if (kind == "WhitespaceSplit") return at_spaces();
  if (kind == "Whitespace") {
    return splitting(Pattern(R"([\w\p{M}\p{Pc}]+|[^\w\p{M}\p{Pc}\s]+)"), Matches::Removed,
                     /*inverts=*/true);
  }
  if (kind == "Punctuation") return splitting(Pattern(punctuation), read_behavior(json));
  if (kind == "BertPreTokenizer")
    return in_turn({at_spaces(), splitting(Pattern(punctuation), Matches::Isolated)});
  if (kind == "Digits") {
    return splitting(Pattern(flag(json, "individual_digits") ? R"(\p{N})" : R"(\p{N}+)"),
                     Matches::Isolated);
  }
  if (kind != "Sequence") refuse_kind("pre-tokenizer", json);
  std::vector<Splitter> steps;
  for (const Json& step : file::as_list(member(json, "pretokenizers")))
    steps.push_back(read_splitter(step));
  return in_turn(std::move(steps));
}

}  // namespace vitrify::text

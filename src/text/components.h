#pragma once

#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

#include "file/json.h"
#include "text/unicode.h"

/// The steps of a tokenizer, each read from its member of Hugging Face's `tokenizer.json`. A kind
/// that is not known throws `Unsupported`.
namespace vitrify::text {

using file::Json;
using Words = std::vector<std::string>;
using Tokens = std::vector<int64_t>;

using Normalizer = std::function<std::string(std::string_view)>;
Normalizer read_normalizer(const Json& json);

/// `is_first` says whether the piece starts the whole text.
using Splitter = std::function<Words(const std::string& piece, bool is_first)>;
Splitter read_splitter(const Json& json);

using Vocabulary = std::unordered_map<std::string, int64_t>;
/// Appends the tokens of one word.
using Model = std::function<void(const std::string& word, Tokens& tokens)>;
Vocabulary read_vocabulary(const Json& model);
/// The vocabulary must outlive it.
Model read_model(const Json& json, const Vocabulary& vocabulary);

using Decoder = std::function<Words(Words)>;
Decoder read_decoder(const Json& json);

// What they share.

const std::string& kind_of(const Json& json);
[[noreturn]] void refuse_kind(std::string_view step, const Json& json);
/// A member that may be missing or null.
bool flag(const Json& json, const char* key, bool otherwise = false);
std::string text_or_empty(const Json& json, const char* key);
/// From the member "pattern".
Pattern read_pattern(const Json& json);
/// The printable character that stands for each byte in a byte-level vocabulary.
const std::vector<std::string>& byte_characters();
/// Whether a Metaspace step marks the start of a text: "always", "first" or "never".
std::string prepend_scheme(const Json& json);

}  // namespace vitrify::text

#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace vitrify::text {

/// Texts as a row-major matrix of tokens, with 1 in the mask for each that is no padding.
struct Batch {
  int64_t length = 0;
  std::vector<int64_t> tokens;
  std::vector<int64_t> mask;
};

/// Fills the rows up to the longest, and to `least`.
Batch pad(std::span<const std::vector<int64_t>> rows, int64_t filler, bool on_the_left,
          int64_t least = 0);

/// What a `tokenizer.json` of Hugging Face's describes. Any number of threads may use it at once.
class Tokenizer {
 public:
  /// Throws `BadFile`, or `Unsupported` for a step that it lacks.
  explicit Tokenizer(std::string_view json);
  ~Tokenizer();
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;

  /// Cut to the file's limit, if it has one. `is_framed` adds the tokens that it puts around a
  /// text.
  std::vector<int64_t> encode(std::string_view text, bool is_framed = true) const;
  /// Padded as the file says, or else on the right.
  Batch encode_all(std::span<const std::string> texts) const;
  /// Special and unknown tokens are left out.
  std::string decode(std::span<const int64_t> tokens) const;

 private:
  struct Steps;
  std::unique_ptr<const Steps> steps_;
};

}  // namespace vitrify::text

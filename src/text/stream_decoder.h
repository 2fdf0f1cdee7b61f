#pragma once

#include <span>
#include <string>

#include "text/tokenizer.h"

namespace vitrify::text {

/// Decodes a text as its tokens come, reading only the last few for each.
class StreamDecoder {
 public:
  /// `tokens` ends with a new one. Gives the text since the last time that it was whole.
  std::string add(const Tokenizer& tokenizer, std::span<const int64_t> tokens);
  /// False while the text may end within a character.
  bool is_whole() const { return pending_ == 0; }

 private:
  size_t window_ = 0;   ///< The last tokens, which are decoded together.
  size_t pending_ = 0;  ///< The last of those, whose text is not yet whole.
  std::string prefix_;  ///< The text of the others.
};

}  // namespace vitrify::text

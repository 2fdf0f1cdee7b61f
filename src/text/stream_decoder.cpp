#include "text/stream_decoder.h"

namespace vitrify::text {
namespace {

/// A token's text depends on no more than so many before it.
constexpr size_t context_tokens = 8;

}  // namespace

std::string StreamDecoder::add(const Tokenizer& tokenizer, std::span<const int64_t> tokens) {
  ++pending_;
  std::string text = tokenizer.decode(tokens.last(++window_));
  if (!text.starts_with(prefix_)) {
    // A run of bytes that is not yet UTF-8 spoils even the characters in it that were whole.
    prefix_.clear();
    window_ = pending_;
    text = tokenizer.decode(tokens.last(window_));
  }
  std::string fresh = text.substr(prefix_.size());
  if (fresh.ends_with("\uFFFD")) return fresh;
  pending_ = 0;
  prefix_ = std::move(text);
  if (window_ > 4 * context_tokens) {
    // The last few stand for all, unless they start within a character or show nothing.
    std::string tail = tokenizer.decode(tokens.last(context_tokens));
    if (!tail.empty() && prefix_.ends_with(tail)) {
      window_ = context_tokens;
      prefix_ = std::move(tail);
    }
  }
  return fresh;
}

}  // namespace vitrify::text

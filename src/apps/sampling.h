#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <vector>

namespace vitrify::apps {

/// How a token is picked. Each member means what its namesake does in transformers.
struct Sampling {
  double temperature = 0;  ///< With 0, the likeliest is taken.
  int64_t top_k = 0;       ///< With 0, there is no limit.
  double top_p = 1;
  double repetition_penalty = 1;
  int64_t no_repeat_ngram_size = 0;
  std::vector<int64_t> suppressed;
  std::vector<int64_t> suppressed_at_first;

  /// Throws if a number is out of its range.
  void check() const;

  /// The token that follows `earlier`, by the `logits`, which it changes.
  int64_t pick(std::span<float> logits, std::span<const int64_t> earlier, bool is_first,
               std::mt19937_64& random) const;
};

}  // namespace vitrify::apps

#include "apps/sampling.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "base/error.h"

namespace vitrify::apps {
namespace {

void forbid(std::span<float> logits, std::span<const int64_t> tokens) {
  for (const int64_t token : tokens) {
    if (token < std::ssize(logits)) logits[token] = -INFINITY;
  }
}

void penalize(std::span<float> logits, std::span<const int64_t> earlier, float penalty) {
  for (const int64_t token : std::set(earlier.begin(), earlier.end())) {
    if (token >= std::ssize(logits)) continue;
    logits[token] = logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty;
  }
}

void forbid_repeats(std::span<float> logits, std::span<const int64_t> earlier, size_t size) {
  for (size_t start = 0; start + size <= earlier.size(); ++start) {
    if (std::ranges::equal(earlier.subspan(start, size - 1), earlier.last(size - 1))) {
      forbid(logits, earlier.subspan(start + size - 1, 1));
    }
  }
}

int64_t likeliest(std::span<const float> logits) {
  int64_t best = 0;
  float most = -INFINITY;
  for (int64_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] <= most) continue;
    require(!std::isnan(logits[token]), "the model's scores hold a NaN");
    most = logits[best = token];
  }
  return best;
}

}  // namespace

void Sampling::check() const {
  require(temperature >= 0 && std::isfinite(temperature),
          "the temperature is {}, and must be 0 or more", temperature);
  require(top_k >= 0, "top_k is {}, and must be 0 or more", top_k);
  require(top_p > 0 && top_p <= 1, "top_p is {}, and must be above 0 and at most 1", top_p);
  require(repetition_penalty > 0 && std::isfinite(repetition_penalty),
          "the repetition penalty is {}, and must be above 0", repetition_penalty);
}

int64_t Sampling::pick(std::span<float> logits, std::span<const int64_t> earlier, bool is_first,
                       std::mt19937_64& random) const {
  if (repetition_penalty != 1) penalize(logits, earlier, static_cast<float>(repetition_penalty));
  if (no_repeat_ngram_size > 0) forbid_repeats(logits, earlier, no_repeat_ngram_size);
  forbid(logits, suppressed);
  if (is_first) forbid(logits, suppressed_at_first);
  const int64_t best = likeliest(logits);
  if (temperature == 0 || !std::isfinite(logits[best])) return best;

  std::vector<int32_t> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  const auto is_likelier = [&](int32_t a, int32_t b) {
    return std::pair(logits[b], a) < std::pair(logits[a], b);
  };
  if (top_k > 0 && top_k < std::ssize(tokens)) {
    std::ranges::partial_sort(tokens, tokens.begin() + top_k, is_likelier);
    tokens.resize(top_k);
  } else if (top_p < 1) {
    std::ranges::sort(tokens, is_likelier);
  }
  std::vector<double> totals;
  totals.reserve(tokens.size());
  for (double total = 0; const int32_t token : tokens) {
    totals.push_back(total += std::exp((logits[token] - logits[best]) / temperature));
  }
  const double kept = *std::ranges::lower_bound(totals, top_p * totals.back());
  // The standard's distributions may differ between libraries, and a seed must not.
  const double draw = std::ldexp(static_cast<double>((random() >> 11) + 1), -53) * kept;
  return tokens[std::ranges::lower_bound(totals, draw) - totals.begin()];
}

}  // namespace vitrify::apps

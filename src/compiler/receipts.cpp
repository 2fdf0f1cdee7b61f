#include "compiler/receipts.h"

#include <cstring>

#include "base/disk_cache.h"
#include "base/extent_codec.h"

namespace vitrify {

Receipts find_receipts(const Digest& program) {
  const std::string bytes = disk_cache::find(program).value_or("");
  std::vector<int64_t> all(bytes.size() / sizeof(int64_t));
  if (!all.empty()) std::memcpy(all.data(), bytes.data(), all.size() * sizeof(int64_t));
  std::span<const int64_t> numbers = all;
  const auto word = [&] { return static_cast<uint64_t>(decode_number(numbers)); };
  Receipts receipts;
  while (!numbers.empty()) {
    codegen::Receipt& receipt = receipts[Digest{word(), word()}];
    receipt.code = {word(), word()};
    for (uint64_t count = word(); count > 0; --count) {
      receipt.facts.push_back(decode_number(numbers));
    }
  }
  return receipts;
}

void keep_receipts(const Digest& program, const Receipts& receipts) {
  std::vector<uint64_t> words;
  for (const auto& [kernel, receipt] : receipts) {
    words.insert(words.end(), {kernel.high, kernel.low, receipt.code.high, receipt.code.low,
                               receipt.facts.size()});
    words.insert(words.end(), receipt.facts.begin(), receipt.facts.end());
  }
  disk_cache::insert(
      program, {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(uint64_t)});
}

}  // namespace vitrify

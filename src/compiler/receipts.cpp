#include "compiler/receipts.h"

#include "base/disk_cache.h"
#include "base/extent_codec.h"

namespace vitrify {

Receipts find_receipts(const Digest& program) {
  const std::vector<int64_t> all = numbers_in(disk_cache::find(program).value_or(""));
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
  std::vector<int64_t> numbers;
  for (const auto& [kernel, receipt] : receipts) {
    for (const uint64_t word :
         {kernel.high, kernel.low, receipt.code.high, receipt.code.low, receipt.facts.size()}) {
      numbers.push_back(static_cast<int64_t>(word));
    }
    numbers.insert(numbers.end(), receipt.facts.begin(), receipt.facts.end());
  }
  disk_cache::insert(program, bytes_of(numbers));
}

}  // namespace vitrify

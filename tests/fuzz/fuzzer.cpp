// Usage: fuzzer --subject=NAME [--seeds=FOLDER] [libFuzzer's options] [FOLDER or FILE]...
// With --seeds, it first writes the subject's seeds there.

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "subjects.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace {

const vitrify::fuzz::Subject* subject = nullptr;

std::string_view as_text(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  const auto option = [&](std::string_view prefix) {
    for (const std::string_view argument : std::span(*arguments, *count)) {
      if (argument.starts_with(prefix)) return argument.substr(prefix.size());
    }
    return std::string_view();
  };
  for (const vitrify::fuzz::Subject& each : vitrify::fuzz::subjects()) {
    if (each.name == option("--subject=")) subject = &each;
  }
  if (subject == nullptr) {
    fmt::print(stderr, "--subject must name a row of tests/fuzz/subjects.cpp\n");
    std::exit(2);
  }
  if (const std::filesystem::path folder = option("--seeds="); !folder.empty()) {
    std::filesystem::create_directories(folder);
    for (int number = 0; const std::string& seed : subject->seeds()) {
      std::ofstream(folder / fmt::format("seed-{}", number++), std::ios::binary) << seed;
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  subject->attempt(as_text(data, size));
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  vitrify::fuzz::Random random(seed);
  // libFuzzer's own changes suit a header, but leave few programs valid.
  if (random() % 10 < (subject->name == "program" ? 1 : 7))
    return LLVMFuzzerMutate(data, size, most);
  const std::string next = subject->mutate(as_text(data, size), random);
  if (next.size() > most) return size;
  std::ranges::copy(next, data);
  return next.size();
}

// The quick form of `make fuzz`: the same mutations in each run, with no guidance.

#include <gtest/gtest.h>

#include <cstdlib>
#include <map>

#include "file/operations.h"
#include "seeds.h"
#include "subjects.h"

namespace vitrify::fuzz {
namespace {

/// Keeps the tests out of the user's cache, as no folder can be made under a device.
const bool has_no_cache = setenv("VITRIFY_CACHE_DIR", "/dev/null", 1) == 0;

class Fuzz : public testing::TestWithParam<Subject> {};

INSTANTIATE_TEST_SUITE_P(, Fuzz, testing::ValuesIn(subjects().begin(), subjects().end()),
                         [](const auto& test) { return std::string(test.param.name); });

TEST_P(Fuzz, NoMutationBreaksAPromise) {
  const Subject& subject = GetParam();
  const bool is_program = subject.name == "program";
  const int attempts = is_program ? 200 : 1000;
  std::vector<std::string> pool = subject.seeds();
  std::map<Outcome, int> counts;
  Random random;  // NOLINT(cert-msc*): the same inputs each time
  for (int attempt = 0; attempt < attempts; ++attempt) {
    const std::string input = subject.mutate(pool[random() % pool.size()], random);
    Outcome outcome = Outcome::Refused;
    EXPECT_NO_THROW(outcome = subject.attempt(input)) << testing::PrintToString(input);
    ++counts[outcome];
    if (outcome != Outcome::Refused) pool.push_back(input);
  }
  // Mutations that never got in, or were never refused, would show little.
  EXPECT_GT(counts[Outcome::Refused], attempts / 20);
  EXPECT_GT(counts[is_program ? Outcome::Ran : Outcome::Read], attempts / 20);
}

TEST(Seeds, HoldEveryOperation) {
  std::string all;
  for (const std::string& seed : program_seeds()) all += seed;
  for (const Operation& operation : file::saved_operations()) {
    const std::string member = R"("op":")" + std::string(file::saved_name(operation)) + '"';
    EXPECT_NE(all.find(member), std::string::npos) << member;
  }
}

}  // namespace
}  // namespace vitrify::fuzz

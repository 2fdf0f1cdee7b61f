#include "base/text.h"

#include <gtest/gtest.h>

#include <array>
#include <functional>

#include "base/error.h"

namespace vitrify {
namespace {

constexpr std::array<std::string_view, 3> options{"freeze", "debug", "quantization"};

TEST(Nearest, FindsWhatWasMeant) {
  EXPECT_EQ(nearest("quantisation", options), "quantization");
  EXPECT_EQ(nearest("dbug", options), "debug");
  EXPECT_EQ(nearest("freezed", options), "freeze");
  EXPECT_EQ(nearest("", options), "debug");
}

TEST(Nearest, NeedsACandidate) { EXPECT_THROW(nearest("debug", {}), Error); }

TEST(Join, SeparatesOnlyBetweenItems) {
  EXPECT_EQ(join(options, ", ", std::identity()), "freeze, debug, quantization");
  EXPECT_EQ(join(std::array{"", "a"}, ",", std::identity()), ",a");
}

}  // namespace
}  // namespace vitrify

#include "base/extent.h"

#include <gtest/gtest.h>

#include "base/error.h"
#include "base/extent_codec.h"

namespace vitrify {

void PrintTo(const Extent& extent, std::ostream* stream) { *stream << extent.to_string(); }

namespace {

class Extents : public testing::Test {
 protected:
  Extent m = Extent::symbol(0, {1, INT64_MAX});
  Extent n = Extent::symbol(1, {2, 100});
  Extent i = Extent::variable(0, m);
  Extent j = Extent::variable(1, n);
  Extent k = Extent::variable(2, 8);
};

TEST_F(Extents, SurviveBeingEncoded) {
  const std::vector<Extent> extents{7, m * m * n - 3 * n + 1, floor_div(max(m, n) + 1, min(m, 8))};
  std::vector<int64_t> numbers;
  for (const Extent& extent : extents) encode(extent, numbers);
  std::span<const int64_t> rest = numbers;
  for (const Extent& extent : extents) EXPECT_EQ(decode_extent(rest), extent);
  EXPECT_THROW(decode_extent(rest), Error);
}

TEST_F(Extents, EqualPolynomialsHaveOneForm) {
  EXPECT_EQ((m + n) * (m - n), m * m - n * n);
  EXPECT_EQ(n * 2 + m + 3 - n, 3 + m + n);
  EXPECT_EQ((m * n - n * m).constant(), 0);
  EXPECT_EQ(max(m, n), max(n, m));
  EXPECT_NE(m * n, m + n);
  EXPECT_NE(m.as_atom(), nullptr);
  EXPECT_EQ((m * 2).as_atom(), nullptr);
}

TEST_F(Extents, ConstantsDivideAsInPython) {
  EXPECT_EQ(floor_div(-7, 2), -4);
  EXPECT_EQ(floor_div(7, -2), -4);
  EXPECT_EQ(mod(-7, 3), 2);
  EXPECT_EQ(mod(7, -3), -2);
  EXPECT_EQ(ceil_div(7, 2), 4);
  EXPECT_THROW(floor_div(m, 0), Error);
}

TEST_F(Extents, MultiplesLeaveADivision) {
  EXPECT_EQ(floor_div(m * 6 + 7, 3), m * 2 + 2);
  EXPECT_EQ(floor_div(m * n * 4, n * 2), m * 2);
  EXPECT_EQ(floor_div(m * 4 + 2, 8), floor_div(m, 2));
  EXPECT_EQ(floor_div(floor_div(m, 2), 3), floor_div(m, 6));
  EXPECT_EQ(divide_exactly(m * m - 1, m + 1), m - 1);
  EXPECT_EQ(divide_exactly(m * 3, 2), std::nullopt);
  EXPECT_EQ(divide_exactly(m, 0), std::nullopt);
}

TEST_F(Extents, AJoinedIndexSplitsIntoItsParts) {
  const Extent flat = (i * n + j) * 8 + k;
  EXPECT_EQ(mod(flat, 8), k);
  EXPECT_EQ(mod(floor_div(flat, 8), n), j);
  EXPECT_EQ(floor_div(flat, n * 8), i);
}

TEST_F(Extents, ASplitIndexJoinsAgain) {
  const Shape parts{floor_div(i, n * 8), mod(floor_div(i, 8), n), mod(i, 8)};
  EXPECT_EQ(dot(parts, row_major_strides({m, n, 8})), i);
}

TEST_F(Extents, BoundsDecideWhatTheyCan) {
  EXPECT_EQ(min(i, m - 1), i);
  EXPECT_EQ(max(n, 2), n);
  EXPECT_EQ(Extent::variable(3, 1), 0);
  EXPECT_TRUE(provably_less_equal(i * n + j + 1, m * n));
  EXPECT_FALSE(provably_less_equal(i * n + j + 2, m * n));
  EXPECT_FALSE(provably_less_equal(n, m));
  EXPECT_EQ((n * 2 - k).range(), (Range{-3, 200}));
  EXPECT_EQ((n - m).range(), (Range{INT64_MIN, 99}));
}

TEST_F(Extents, SubstitutesAllAtOnceAndSimplifies) {
  const Extent swapped =
      (m - n * 2).substitute([&](const Atom& atom) { return std::optional(atom.id == 0 ? n : m); });
  EXPECT_EQ(swapped, n - m * 2);
  EXPECT_EQ(floor_div(i, 8).substitute(0, j * 8 + k), j);
}

TEST_F(Extents, KnowsItsVariables) {
  const Extent index = floor_div(k + i, 3) * m;
  EXPECT_EQ(index.variables(), (std::vector{0, 2}));
  EXPECT_TRUE(index.depends_on(2));
  EXPECT_FALSE(index.depends_on(1));
  EXPECT_FALSE(floor_div(m, n).has_variables());
}

TEST_F(Extents, ThrowsRatherThanOverflow) {
  EXPECT_EQ((m * n + i).evaluate(std::vector<int64_t>{3, 5}), 15);
  EXPECT_THROW((m * m).evaluate(std::vector{int64_t{1} << 32}), Error);
  EXPECT_THROW(n.evaluate(std::vector<int64_t>{3}), Error);
  EXPECT_THROW(Extent(INT64_MAX) + 1, Error);
  EXPECT_THROW(floor_div(INT64_MIN, -1), Error);
  EXPECT_THROW(divide_exactly(m * INT64_MIN, -1), Error);
}

TEST_F(Extents, Prints) {
  EXPECT_EQ((m * n * 2 - k - 3).to_string(), "2*s0*s1 - i2 - 3");
  EXPECT_EQ(to_string({floor_div(m + 1, 2), min(m, n), 0}), "[((s0 + 1) // 2), min(s0, s1), 0]");
}

}  // namespace
}  // namespace vitrify

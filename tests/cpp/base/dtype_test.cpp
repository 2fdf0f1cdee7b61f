#include "base/dtype.h"

#include <gtest/gtest.h>

#include <cmath>

#include "base/error.h"

namespace vitrify {
namespace {

TEST(DType, IsFoundByItsName) {
  for (int i = 0; i <= static_cast<int>(DType::F64); ++i) {
    EXPECT_EQ(dtype_named(name(static_cast<DType>(i))), static_cast<DType>(i));
  }
  EXPECT_EQ(dtype_named("bfloat16"), DType::BF16);
  EXPECT_EQ(dtype_named("complex64"), std::nullopt);
}

TEST(Scalar, IntegersWrapToTheirType) {
  EXPECT_EQ(Scalar::integer(DType::I8, 200).as_integer(), -56);
  EXPECT_EQ(Scalar::integer(DType::U8, -1).as_integer(), 255);
  EXPECT_EQ(Scalar::integer(DType::I32, int64_t{1} << 31).as_integer(), INT32_MIN);
  EXPECT_EQ(Scalar::integer(DType::Bool, 256).as_integer(), 1);
}

TEST(Scalar, RealsTruncateToIntegersThatCanHoldThem) {
  EXPECT_EQ(Scalar::real(DType::I32, -2.9).as_integer(), -2);
  EXPECT_EQ(Scalar::real(DType::Bool, 0.1).as_integer(), 1);
  EXPECT_THROW(Scalar::real(DType::I64, 0x1p63), Error);
  EXPECT_THROW(Scalar::real(DType::I32, NAN), Error);
}

TEST(Scalar, Float32RoundsOnce) {
  EXPECT_EQ(Scalar::real(DType::F32, 0.1).as_real(), double{0.1F});
  EXPECT_EQ(Scalar::real(DType::F64, 0.1).as_real(), 0.1);
  // By way of float64 this would become a tie, and go down.
  const int64_t just_above_a_tie = (int64_t{1} << 60) + (int64_t{1} << 36) + 1;
  EXPECT_EQ(Scalar::integer(DType::F32, just_above_a_tie).as_real(), 0x1p60 + 0x1p37);
}

TEST(Scalar, ComparesByBits) {
  EXPECT_EQ(Scalar::real(DType::F32, NAN), Scalar::real(DType::F32, NAN));
  EXPECT_NE(Scalar::real(DType::F32, 0.0), Scalar::real(DType::F32, -0.0));
  EXPECT_NE(Scalar::integer(DType::I32, 1), Scalar::integer(DType::I64, 1));
}

TEST(Scalar, KnowsTheEndsOfEachType) {
  EXPECT_EQ(Scalar::lowest(DType::I16).as_integer(), INT16_MIN);
  EXPECT_EQ(Scalar::highest(DType::I64).as_integer(), INT64_MAX);
  EXPECT_EQ(Scalar::lowest(DType::U8).as_integer(), 0);
  EXPECT_EQ(Scalar::highest(DType::U8).as_integer(), 255);
  EXPECT_EQ(Scalar::highest(DType::Bool).as_integer(), 1);
  EXPECT_EQ(Scalar::lowest(DType::F16).as_real(), -INFINITY);
}

TEST(Scalar, PrintsAsFewDigitsAsTellItApart) {
  EXPECT_EQ(Scalar::real(DType::F32, 0.1).to_string(), "0.1");
  EXPECT_EQ(Scalar::real(DType::F64, 0.1F).to_string(), "0.10000000149011612");
  EXPECT_EQ(Scalar::integer(DType::I8, -3).to_string(), "-3");
}

}  // namespace
}  // namespace vitrify

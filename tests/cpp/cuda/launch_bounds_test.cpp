#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "codegen/backend.h"
#include "cuda/emit/builder.h"

namespace vitrify::cuda {
namespace {

// LLVM ignores, without a word, the way in which another of its releases is told of them.
TEST(LaunchBounds, ReachThePtx) {
  ScheduledKernel kernel;
  kernel.slots = 1;
  kernel.threads = 192;
  Builder builder(kernel, 0, DType::I32);
  builder.store(builder.buffer(0, DType::I32, false), builder.thread());
  const std::string ptx = codegen::compile_to_assembly(builder.finish());
  EXPECT_THAT(ptx, testing::HasSubstr(".visible .entry kernel("));
  EXPECT_THAT(ptx, testing::HasSubstr(".maxntid 192"));
  EXPECT_THAT(ptx, testing::HasSubstr(".minnctapersm 1"));
}

}  // namespace
}  // namespace vitrify::cuda

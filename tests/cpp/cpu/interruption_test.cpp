#include "base/interruption.h"

#include <gtest/gtest.h>

#include <cstring>

#include "base/error.h"
#include "cpu/device/memory.h"

namespace vitrify::cpu {
namespace {

TEST(Interruption, ACheckThatRunsProgramsSparesTheWorkingMemoryOfTheCallAroundIt) {
  constexpr size_t bytes = 1 << 20;
  std::byte* outer = working_memory(bytes);
  std::memset(outer, 1, bytes);
  set_interruption_check([] {
    const WorkingMemoryInUse reserved;
    std::memset(working_memory(2 * bytes), 2, 2 * bytes);
    return true;
  });
  try {
    while (true) allow_interruption();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::Interrupted);
  }
  set_interruption_check(nullptr);
  ASSERT_EQ(working_memory(bytes), outer);
  EXPECT_EQ(outer[bytes - 1], std::byte{1});
}

}  // namespace
}  // namespace vitrify::cpu

#include "cpu/device/contents.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <vector>

#include "base/descriptor.h"

namespace vitrify::cpu {
namespace {

constexpr size_t bytes = 20'000;

void expect_each_byte_noticed(uint8_t* data, bool maps_file) {
  for (size_t at = 0; at < bytes; at += at < bytes - 100 ? 97 : 1) {
    const uint64_t before = hash_contents(data, bytes, maps_file);
    ++data[at];
    ASSERT_NE(hash_contents(data, bytes, maps_file), before) << at;
  }
}

TEST(Contents, ChangeWithAnyByte) {
  std::vector<uint8_t> memory(bytes);
  expect_each_byte_noticed(memory.data(), false);
}

TEST(Contents, OfAMappedFileChangeWithWritesAndNotWithReads) {
  const Descriptor file(memfd_create("weights", 0));
  ASSERT_EQ(ftruncate(*file, 2 * bytes), 0);
  void* mapping = mmap(nullptr, 2 * bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE, *file, 0);
  ASSERT_NE(mapping, MAP_FAILED);
  uint8_t* data = static_cast<uint8_t*>(mapping) + 100;
  const uint64_t untouched = hash_contents(data, bytes, true);
  EXPECT_EQ(static_cast<volatile uint8_t*>(data)[bytes / 2], 0);
  EXPECT_EQ(hash_contents(data, bytes, true), untouched);
  expect_each_byte_noticed(data, true);
  munmap(mapping, 2 * bytes);
}

}  // namespace
}  // namespace vitrify::cpu

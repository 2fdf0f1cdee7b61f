#include "../guard_pages.h"
#include "elements.h"
#include "harness.h"

namespace vitrify::cpu {
namespace {

using namespace harness;

enum class Access : uint8_t { Contiguous, Strided, Indexed };

/// Loads from buffer 0 and stores to buffer 1 by `access`, and shows the whole vector in buffer 2.
void emit_copy(Builder& b, Access access, DType dtype, int lanes, const Value& active) {
  const Pointer from = b.buffer(0, dtype, true);
  const Pointer to = b.buffer(1, dtype, false);
  const Value stride = b.size(1);
  Value loaded;
  if (access == Access::Contiguous) {
    loaded = b.load(from, lanes, active);
    b.store(to, loaded, active);
  } else if (access == Access::Strided) {
    loaded = b.load_strided(from, stride, lanes, active);
    b.store_strided(to, stride, loaded, active);
  } else {
    loaded = b.gather(from, b.iota(lanes) * stride, active);
    b.scatter(to, b.iota(lanes) * stride, loaded, active);
  }
  b.store(b.buffer(2, dtype, false), loaded);
}

void check_copy(const Runnable& kernel, Access access, DType dtype, int lanes, int count) {
  constexpr uint8_t untouched = 0xee;
  const int width = size_in_bytes(dtype);
  const int stride = access == Access::Contiguous ? 1 : 3;
  const int bytes = ((count - 1) * stride + 1) * width;
  const std::array memory{guarded_memory(bytes, GuardPage::After),
                          guarded_memory(bytes, GuardPage::After)};
  const std::span source(reinterpret_cast<uint8_t*>(memory[0].get()), bytes);
  const std::span destination(reinterpret_cast<uint8_t*>(memory[1].get()), bytes);
  std::vector<uint8_t> expected_destination(bytes, untouched);
  std::vector<uint8_t> expected_vector(lanes * width, 0);
  for (int i = 0; i < bytes; ++i) {
    source[i] = i * 5 % 61;
    destination[i] = untouched;
    if (i / width % stride != 0) continue;
    expected_destination[i] = dtype == DType::Bool ? source[i] != 0 : source[i];
    expected_vector[i / width / stride * width + i % width] = expected_destination[i];
  }
  std::vector<uint8_t> vector(lanes * width, untouched);
  kernel({source.data(), destination.data(), vector.data()}, {count, stride});
  SCOPED_TRACE(testing::Message() << name(dtype) << ", " << count << " of " << lanes
                                  << " lanes, access " << static_cast<int>(access));
  EXPECT_EQ(vector, expected_vector);
  EXPECT_EQ(std::vector(destination.begin(), destination.end()), expected_destination);
}

constexpr std::array accesses{Access::Contiguous, Access::Strided, Access::Indexed};
constexpr std::array dtypes{DType::Bool, DType::F16, DType::F32, DType::I64};

TEST(MemoryAssembly, EveryTargetCompilesEveryAccess) {
  for (const Isa& isa : known_isas()) {
    if (host_supports(isa)) continue;
    const Module module = build(isa, [](Builder& b) {
      for (const Access access : accesses) {
        for (const DType dtype : dtypes) {
          emit_copy(b, access, dtype, b.target().loop_lanes(), b.size(0));
          emit_copy(b, access, dtype, b.target().loop_lanes(), b.index(3));
        }
      }
    });
    const std::string text = module.assembly();
    EXPECT_EQ(occurrences(text, "\tcall") + occurrences(text, "\tbl\t"), 0) << isa.name;
  }
}

VITRIFY_ON_EACH_ISA(Memory);

TEST_P(Memory, TouchesOnlyTheLanesCountedAtRunTime) {
  for (const Access access : accesses) {
    for (const DType dtype : dtypes) {
      for (const int width : {1, 2, lanes(), 16}) {
        const Runnable kernel =
            compile([&](Builder& b) { emit_copy(b, access, dtype, width, b.size(0)); });
        for (int count = 1; count <= width; ++count)
          check_copy(kernel, access, dtype, width, count);
      }
    }
  }
}

TEST_P(Memory, TouchesOnlyTheLanesCountedNow) {
  for (const Access access : accesses) {
    for (const DType dtype : dtypes) {
      for (const auto& [count, width] : {std::pair(1, 4), {3, 4}, {7, 8}, {11, 16}, {16, 16}}) {
        const Runnable kernel = compile([&](Builder& b) {
          emit_copy(b, access, dtype, width, count == width ? Value{} : b.index(count));
        });
        check_copy(kernel, access, dtype, width, count);
      }
    }
  }
}

TEST_P(Memory, StridesMayBeNegativeAndPointersMayStray) {
  const Runnable kernel = compile([](Builder& b) {
    const Pointer far = b.buffer(0, DType::I32, true) + b.size(0);
    b.prefetch(far, 1);
    b.prefetch(far, 2);
    const Pointer last = select(b.size(0) > 0, far + (3 - b.size(0)), far);
    b.store(b.buffer(1, DType::I32, false), b.load_strided(last, b.index(-1), 4));
  });
  std::array in{1, 2, 3, 4};
  std::array<int, 4> out{};
  kernel({in.data(), out.data()}, {int64_t{1} << 50});
  EXPECT_EQ(out, (std::array{4, 3, 2, 1}));
}

TEST_P(Memory, LoadsSeeStoresThroughAnotherBuffer) {
  const Runnable kernel = compile([](Builder& b) {
    b.loop(b.index(0), b.size(0), 1, [&](const Value&) {
      b.store(b.buffer(1, DType::I32, false), b.load(b.buffer(0, DType::I32, false)) + 1);
    });
  });
  int counter = 0;
  kernel({&counter, &counter}, {5});
  EXPECT_EQ(counter, 5);
}

}  // namespace
}  // namespace vitrify::cpu

#include "cpu/isa.h"

#include <gmock/gmock.h>

#include <cstdlib>

#include "../base/scratch_folder.h"
#include "base/error.h"
#include "cpu/host.h"

namespace vitrify::cpu {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Isa, EachTileFitsItsRegisters) {
  for (const Isa& isa : known_isas()) {
    const int accumulators = isa.tile_rows * isa.tile_vectors;
    EXPECT_GE(accumulators, 8) << isa.name;
    EXPECT_LE(accumulators + isa.tile_vectors + (isa.has_fma ? 1 : 2), isa.registers) << isa.name;
  }
}

TEST(Target, NarrowTypesTakeTheLanesOfFloat32) {
  const Target target{{.vector_bytes = 32, .tile_vectors = 2}};
  EXPECT_EQ(target.lanes(DType::I8), 32);
  EXPECT_EQ(target.loop_lanes(), 8);
  EXPECT_EQ(target.panel_width(DType::BF16), 16);
  EXPECT_EQ(target.panel_width(DType::F64), 8);
}

TEST(Target, TakesTheInstructionThatIsFastestForItsRowsAndItsMaker) {
  const auto fastest = [](std::string_view isa, Vendor vendor, DType element, int64_t rows) {
    const Target target{.isa = *std::ranges::find(known_isas(), isa, &Isa::name), .vendor = vendor};
    return target.fastest(element, rows).value_or(MatrixInstruction{"fma"}).name;
  };
  EXPECT_EQ(fastest("avx512_bf16", Vendor::Other, DType::BF16, 99), "vdpbf16ps");
  EXPECT_EQ(fastest("avx512_bf16", Vendor::Intel, DType::BF16, 99), "fma");
  EXPECT_EQ(fastest("avx512_amx", Vendor::Intel, DType::BF16, 99), "tdpbf16ps");
  EXPECT_EQ(fastest("avx512_amx", Vendor::Intel, DType::BF16, 1), "fma");
  EXPECT_EQ(fastest("avx512_amx", Vendor::Intel, DType::I8, 1), "vpdpbusd");
  EXPECT_EQ(fastest("neon_i8mm", Vendor::Other, DType::I8, 2), "smmla");
}

TEST(Host, ReadsTheCachesThatLinuxLists) {
  const ScratchFolder folder;
  for (int index = 0;
       const auto& [level, type, size] : {std::tuple("1\n", "Instruction\n", "32K\n"),
                                          {"1\n", "Data\n", "64K\n"},
                                          {"2\n", "Unified\n", "2048K\n"}}) {
    const std::filesystem::path cache = "index" + std::to_string(index++);
    folder.write(cache / "level", level);
    folder.write(cache / "type", type);
    folder.write(cache / "size", size);
  }
  EXPECT_EQ(host::listed_cache_bytes(folder.path, 1), 64 << 10);
  EXPECT_EQ(host::listed_cache_bytes(folder.path, 2), 2 << 20);
  EXPECT_EQ(host::listed_cache_bytes(folder.path, 3), std::nullopt);
}

class HostTarget : public testing::Test {
 protected:
  HostTarget() {
    if (const char* value = std::getenv("VITRIFY_ISA")) outer_ = value;
  }
  ~HostTarget() override { set_ceiling(outer_); }

  static void set_ceiling(std::string_view isa) {
    setenv("VITRIFY_ISA", std::string(isa).c_str(), 1);
  }

 private:
  std::string outer_;
};

TEST_F(HostTarget, IsTheBestThatRunsUpToTheCeiling) {
  std::string_view best;
  set_ceiling("");
  const Isa unlimited = host_target().isa;
  for (const Isa& isa : known_isas()) {
    if (isa.architecture != unlimited.architecture) continue;
    if (host_supports(isa)) best = isa.name;
    set_ceiling(isa.name);
    EXPECT_EQ(host_target().isa.name, best);
  }
  EXPECT_EQ(unlimited.name, best);
}

TEST_F(HostTarget, RefusesACeilingThatMakesNoSense) {
  set_ceiling("");
  const Architecture own = host_target().isa.architecture;
  set_ceiling("avx3");
  EXPECT_THAT(host_target, ThrowsMessage<Error>(HasSubstr("not one of sse4, avx2")));
  set_ceiling(own == Architecture::X86 ? "neon" : "avx2");
  EXPECT_THAT(host_target, ThrowsMessage<Error>(HasSubstr("another architecture")));
}

}  // namespace
}  // namespace vitrify::cpu

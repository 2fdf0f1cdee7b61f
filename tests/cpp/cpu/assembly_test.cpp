#include <gmock/gmock.h>

#include <regex>

#include "harness.h"

namespace vitrify::cpu {
namespace {

using namespace harness;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

std::string assembly(std::string_view isa, const Emit& emit) {
  return build(isa_named(isa), emit).assembly();
}

Pointer input(Builder& b, int slot = 0) { return b.buffer(slot, DType::F32, true); }
Pointer output(Builder& b, DType dtype = DType::F32) { return b.buffer(2, dtype, false); }

/// The register tile of a matrix product.
void emit_tile(Builder& b) {
  const int rows = b.target().isa.tile_rows;
  const int vectors = b.target().isa.tile_vectors;
  const int lanes = b.target().loop_lanes();
  const Values zeros(rows * vectors, b.constant(Scalar::real(DType::F32, 0), lanes));
  const Values sums = b.loop(b.index(0), b.size(0), 1, zeros, [&](const Value& k, Values next) {
    for (int i = 0; i < rows * vectors; ++i) {
      const Value left = b.load(input(b, 0) + k * rows + i / vectors);
      const Value right = b.load(input(b, 1) + k * (vectors * lanes) + i % vectors * lanes, lanes);
      next[i] = mul_add(left, right, next[i]);
    }
    return next;
  });
  for (int i = 0; i < rows * vectors; ++i) b.store(output(b) + i * lanes, sums[i]);
}

TEST(Assembly, ATileFillsTheWidestRegistersAndDoesNotSpill) {
  for (const auto& [isa, multiply, operand] : {std::tuple("sse4", "mulps", "%xmm"),
                                               {"avx2", "vfmadd", "%ymm"},
                                               {"avx512", "vfmadd", "%zmm"},
                                               {"neon", "fmla", ".4s"}}) {
    const std::string text = assembly(isa, emit_tile);
    EXPECT_EQ(occurrences(text, multiply), isa_named(isa).tile_rows * isa_named(isa).tile_vectors);
    EXPECT_THAT(text, HasSubstr(operand));
    // AArch64 saves eight registers for its caller, in pairs of 64 bits.
    EXPECT_THAT(text, Not(ContainsRegex("\\(%rsp\\)|q[0-9]+, \\[sp")));
  }
}

TEST(Assembly, InvariantWorkLeavesTheLoop) {
  const std::string text = assembly("avx2", [](Builder& b) {
    b.loop(b.index(0), b.size(0), 8, [&](const Value& i) {
      b.store(output(b) + i, b.load(input(b) + i, 8) * sqrt(b.load(input(b, 1))));
    });
  });
  const size_t loop = text.rfind(".p2align", text.find("vmulps"));
  EXPECT_LT(text.find("vsqrtss"), loop) << text;
  EXPECT_LT(text.find("vbroadcastss"), loop) << text;
  EXPECT_EQ(occurrences(text, "vmulps"), 1) << text;
}

TEST(Assembly, OnlyACountThatIsUnknownCostsAMask) {
  const auto copy = [](std::optional<int> count) {
    return [count](Builder& b) {
      const Value active = count ? b.index(*count) : b.size(0);
      b.store(output(b), b.load(input(b), b.target().loop_lanes(), active) + 1, active);
    };
  };
  EXPECT_THAT(assembly("avx2", copy(7)), Not(HasSubstr("maskmov")));
  EXPECT_THAT(assembly("avx2", copy(std::nullopt)), HasSubstr("vmaskmovps"));
  EXPECT_THAT(assembly("avx512", copy(std::nullopt)), ContainsRegex("zmm.*\\{%k[1-7]\\}"));
}

TEST(Assembly, ATranspositionTakesOneShuffleForEachRowAndLevel) {
  const std::regex any_shuffle(
      "\t(v?(unpck|shuf|movlh|movhl|perm|insert|blend)|zip|uzp|trn|mov\tv)");
  for (const auto& [isa, most] : {std::pair("sse4", 8), {"avx2", 24}, {"avx512", 64}}) {
    const std::string text = assembly(isa, [](Builder& b) {
      const int size = b.target().loop_lanes();
      Values rows;
      for (int i = 0; i < size; ++i) rows.push_back(b.load(input(b) + i * size, size) + 1);
      rows = transpose(rows);
      for (int i = 0; i < size; ++i) b.store(output(b) + i * size, rows[i] + 1);
    });
    const auto shuffles =
        std::distance(std::sregex_iterator(text.begin(), text.end(), any_shuffle), {});
    EXPECT_GT(shuffles, 0) << text;
    EXPECT_LE(shuffles, most) << text;
  }
}

TEST(Assembly, ConversionsCallNoSupportLibrary) {
  for (const Isa& isa : known_isas()) {
    const std::string text = assembly(isa.name, [](Builder& b) {
      int slot = 0;
      for (const DType half : {DType::F16, DType::BF16}) {
        for (const DType other : {DType::Bool, DType::I64, DType::F32, DType::F64}) {
          for (const int lanes : {1, b.target().loop_lanes()}) {
            for (const auto& [from, to] : {std::pair(half, other), {other, half}}) {
              const Value value = b.load(b.buffer(slot++, from, true), lanes);
              b.store(b.buffer(slot++, to, false), convert(value, to));
            }
          }
        }
      }
    });
    EXPECT_THAT(text, Not(ContainsRegex("\t(callq|bl)\t"))) << isa.name;
    EXPECT_EQ(occurrences(text, "vcvtps2ph") > 0, isa.name.starts_with("avx")) << isa.name;
  }
}

TEST(Assembly, LeavesTheModuleAsItWas) {
  const Module module = build(host_target().isa, emit_tile);
  const std::string before = module.llvm_ir();
  const std::string first = module.assembly();
  EXPECT_EQ(module.llvm_ir(), before);
  EXPECT_EQ(module.assembly(), first);
}

}  // namespace
}  // namespace vitrify::cpu

// The innermost loops of products, for every row of the processor table.

#include <gtest/gtest.h>

#include <regex>
#include <sstream>

#include "../graph/sketch.h"
#include "cpu/emit/generate.h"
#include "cpu/schedule/schedule.h"
#include "cpu/select/algorithms.h"
#include "graph/encoded.h"

namespace vitrify {
namespace {

/// The loops in `assembly` that are one basic block.
std::vector<std::string> innermost_loops(const std::string& assembly) {
  std::vector<std::string> loops;
  std::istringstream lines(assembly);
  std::string label;
  std::string block;
  for (std::string line; std::getline(lines, line);) {
    block += line + '\n';
    if (line.starts_with(".LBB")) {
      label = line.substr(0, line.find(':'));
      block.clear();
    } else if (!label.empty() && line.ends_with(label)) {
      loops.push_back(block);
    }
  }
  return loops;
}

int matches(const std::string& text, const char* pattern) {
  const std::regex expression(pattern);
  return static_cast<int>(std::distance(std::sregex_iterator(text.begin(), text.end(), expression),
                                        std::sregex_iterator()));
}

constexpr const char* any_spill = "\\(%rsp\\)|\\[sp";
constexpr const char* vector_spill = "\\(%rsp\\)|q[0-9]+, \\[sp";

/// The graph's last step is a product, whose hottest loop is whole tiles of `multiply`.
void expect_tile(const Graph& graph, const cpu::Isa& isa, const char* multiply, int rows,
                 const char* spill = any_spill) {
  const cpu::Target target{isa};
  const cpu::Plan plan = cpu::make_plan(cpu::choose_algorithms(graph, target), target);
  const std::string text = cpu::generate(plan.steps.back().kernel(), target).module.assembly();
  const std::vector<std::string> loops = innermost_loops(text);
  ASSERT_FALSE(loops.empty()) << text;
  const auto products = [&](const std::string& loop) { return matches(loop, multiply); };
  const std::string& loop = *std::ranges::max_element(loops, {}, products);
  SCOPED_TRACE(std::string(isa.name) + loop);
  EXPECT_GT(products(loop), 0);
  EXPECT_EQ(products(loop) % (rows * isa.tile_vectors), 0);
  // SSE's instructions overwrite an operand, and LLVM parks a few of the copies on the stack.
  if (isa.has_fma) {
    EXPECT_EQ(matches(loop, spill), 0);
  }
}

/// AMX's loop has four instructions, as a row of a tile has vectors.
int rows_of(const cpu::Isa& isa, std::optional<DType> dot) {
  const cpu::Target target{isa};
  if (!dot || !target.fastest(*dot)) return isa.tile_rows;
  const cpu::Packing packing = cpu::packing_for_dot(target, *dot);
  return packing.unit == cpu::Unit::Tiles ? 1 : packing.tile_rows(isa);
}

TEST(Assembly, AFloatProductMultipliesWholeRegistersAndSpillsNone) {
  const std::map<std::string_view, const char*> multiplies{{"sse4", "mulps.*%xmm"},
                                                           {"avx2", "vfmadd.*%ymm"},
                                                           {"avx512", "vfmadd.*%zmm"},
                                                           {"neon", "fmla\tv[0-9]+\\.4s"}};
  for (const cpu::Isa& isa : cpu::known_isas()) {
    Sketch g;
    g.output(g.relu(g.linear(g.input({64 * isa.tile_rows, 256}), 512)));
    expect_tile(g, isa, multiplies.at(isa.name.substr(0, isa.name.find('_'))), isa.tile_rows);
  }
}

TEST(Assembly, AProductOfCodesUsesTheProcessorsDot) {
  const std::map<std::string_view, const char*> dots{{"sse4", "pmaddwd.*%xmm"},
                                                     {"avx2", "vpmaddwd.*%ymm"},
                                                     {"avx2_vnni", "vpdpbusd.*%ymm"},
                                                     {"avx512", "vpmaddwd.*%zmm"},
                                                     {"avx512_vnni", "vpdpbusd.*%zmm"},
                                                     {"avx512_bf16", "vpdpbusd.*%zmm"},
                                                     {"avx512_amx", "tdpbusd"},
                                                     {"neon_i8mm", "smmla"},
                                                     {"neon", "fmla"},
                                                     {"neon_dot", "sdot\tv[0-9]+\\.4s"}};
  for (const cpu::Isa& isa : cpu::known_isas()) {
    Sketch g;
    const auto codes = [&](const Shape& shape) {
      return build::decode(g, {Format::Int8, g.input(shape, DType::I8), g.input({})});
    };
    g.output(g.matmul(codes({96, 256}), codes({256, 512})));
    expect_tile(g, isa, dots.at(isa.name), rows_of(isa, isa.integer_dot()), vector_spill);
  }
}

TEST(Assembly, CodesOfFourBitsAreMultipliedAsBytesWithoutVnni) {
  const cpu::Isa& isa = *std::ranges::find(cpu::known_isas(), "avx2", &cpu::Isa::name);
  Sketch g;
  const auto codes = [&](Format format, const Shape& shape) {
    return build::decode(g, {format, g.input(shape, info(format).dtype), g.input({})});
  };
  g.output(g.matmul(codes(Format::Int8, {96, 256}), codes(Format::Int4, {256, 512})));
  // The sums of int16 fill the registers, so those of int32 wait on the stack.
  expect_tile(g, isa, "vpmaddubsw.*%ymm", isa.tile_rows, "vpmaddubsw.*\\(%rsp\\)");
}

TEST(Assembly, TheLongStepsOfASparsePanelSpillNothing) {
  const cpu::Isa& isa = *std::ranges::find(cpu::known_isas(), "avx512_vnni", &cpu::Isa::name);
  Sketch g;
  const auto codes = [&](Value bytes) {
    return build::decode(g, {Format::Int8, bytes, g.input({})});
  };
  const Value spread =
      g.add(op::Spread{}, {g.input({128, 512}, DType::I8), g.input({128, 512}, DType::U8)});
  g.output(g.matmul(codes(g.input({96, 256}, DType::I8)), codes(spread)));
  expect_tile(g, isa, "vpdpbusd.*%zmm", isa.tile_rows, "%zmm.*\\(%rsp\\)|\\(%rsp\\), %zmm");
}

TEST(Assembly, AProductOfFewColumnsMultipliesNoIdleVector) {
  const cpu::Isa& isa = *std::ranges::find(cpu::known_isas(), "avx512", &cpu::Isa::name);
  const auto multiplies = [&](int columns) {
    Sketch g;
    g.output(g.linear(g.input({96, 64}), columns));
    const cpu::Plan plan = cpu::make_plan(cpu::choose_algorithms(g, {isa}), {isa});
    return matches(cpu::generate(plan.steps.back().kernel(), {isa}).module.assembly(), "vfmadd");
  };
  EXPECT_GT(multiplies(16), 0);
  EXPECT_EQ(multiplies(40), 3 * multiplies(16));
  EXPECT_EQ(multiplies(64), 4 * multiplies(16));
}

TEST(Assembly, AProductOfBfloat16UsesItsDotWhereThereIsOne) {
  const std::map<std::string_view, const char*> dots{
      {"avx512_bf16", "vdpbf16ps.*%zmm"}, {"avx512_amx", "tdpbf16ps"}, {"neon_i8mm", "bfmmla"}};
  for (const cpu::Isa& isa : cpu::known_isas()) {
    if (!isa.has_fma) continue;
    Sketch g;
    const auto half = [&](const Shape& shape) {
      return g.cast(g.input(shape, DType::BF16), DType::F32);
    };
    g.output(g.matmul(half({96, 256}), half({256, 512})));
    expect_tile(g, isa, dots.contains(isa.name) ? dots.at(isa.name) : "vfmadd|fmla",
                rows_of(isa, DType::BF16));
  }
}

}  // namespace
}  // namespace vitrify

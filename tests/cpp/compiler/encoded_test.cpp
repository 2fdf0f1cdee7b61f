// Products whose sides are codes. The codes are inputs that take every value of their format.

#include "graph/encoded.h"

#include <gmock/gmock.h>

#include <random>

#include "../graph/sketch.h"
#include "cpu/device/device.h"
#include "cpu/schedule/schedule.h"
#include "cpu/select/algorithms.h"
#include "passes/hoist.h"
#include "passes/join_projections.h"
#include "trial.h"

namespace vitrify {
namespace {

using reference::Array;
using testing::Each;
using testing::HasSubstr;
using testing::Not;

struct Coding {
  Format format = Format::Int8;
  int64_t group = 0;  ///< Along the depth.
  bool has_offsets = false;
  int64_t zero = 0;
  bool sparse = false;
  bool is_unsigned = false;
};

/// A sketch that knows which of its inputs are codes.
struct CodedSketch : Sketch {
  Value bytes(const Shape& shape, DType dtype, bool is_weight, Range range) {
    ranges[inputs().size()] = range;
    return is_weight ? weight(shape, dtype) : input(shape, dtype);
  }

  Value spread(Value kept) {
    places.push_back(inputs().size());
    return add(op::Spread{}, {kept, weight(shape(kept), DType::U8)});
  }

  /// Its scales change along `axis` only from group to group, and along no later axis of images.
  Value coded(Shape shape, int axis, const Coding& coding, bool is_weight) {
    const FormatInfo& format = info(coding.format);
    const DType dtype = coding.is_unsigned ? DType::U8 : format.dtype;
    const int64_t lowest = dtype == DType::I8 ? -128 : 0;
    const Extent depth = shape[axis];
    if (coding.sparse) shape[axis] = floor_div(depth, 2);
    Value codes = bytes(shape, dtype, is_weight, {lowest, lowest + (1 << format.bits) - 1});
    if (coding.sparse) codes = spread(codes);

    if (shape.size() == 4) shape[2] = shape[3] = 1;
    shape[axis] = coding.group > 0 ? ceil_div(depth, coding.group) : 1;
    const auto factors = [&](double size) {
      const Value each = times(is_weight ? weight(shape) : input(shape), constant(size));
      return coding.group > 0 ? build::repeat_in_groups(*this, each, axis, coding.group, depth)
                              : each;
    };
    Encoded encoded{coding.format, codes, factors(1 / format.highest), {}, coding.zero};
    if (coding.has_offsets) encoded.offsets = factors(0.5);
    return build::decode(*this, encoded);
  }

  void draw_codes(std::vector<Array>& arrays) const {
    std::minstd_rand random;  // NOLINT(cert-msc*): the same data each time
    for (const auto& [position, range] : ranges) {
      for (double& code : arrays[position].elements) {
        code = static_cast<double>(std::uniform_int_distribution(range.low, range.high)(random));
      }
    }
    for (const size_t position : places) {
      std::vector<double>& all = arrays[position].elements;
      const auto columns = static_cast<size_t>(arrays[position].shape.back());
      for (size_t i = 0; i < all.size(); ++i) {
        const bool is_second = i / columns % 2 == 1;
        const auto drawn = static_cast<double>(is_second ? 1 + random() % 3 : random() % 4);
        all[i] = is_second ? std::fmod(all[i - columns] + drawn, 4) : drawn;
      }
    }
  }

  std::map<size_t, Range> ranges;
  std::vector<size_t> places;
};

/// The first line of each product's kernel.
std::vector<std::string> tiles_of(const Graph& graph, const cpu::Target& target) {
  const Graph main = passes::hoist(cpu::choose_algorithms(graph, target), false).graph;
  std::vector<std::string> lines;
  for (const cpu::Step& step : cpu::make_plan(main, target, true).steps) {
    const std::string text = to_string(step.kernel());
    if (step.kernel().kernel_template() == cpu::KernelTemplate::Product)
      lines.push_back(text.substr(0, text.find('\n')));
  }
  EXPECT_FALSE(lines.empty()) << "a claim about each tile would hold of none";
  return lines;
}

class Codes : public testing::TestWithParam<NamedTarget> {
 protected:
  void check(const std::vector<Integers>& sizes = {{}}, const CompileOptions& options = {}) const {
    const Compiled compiled = compile(g, GetParam().target, options);
    for (const Integers& each : sizes) {
      const Trial trial(g, each, [&](std::vector<Array>& inputs) { g.draw_codes(inputs); });
      EXPECT_TRUE(trial.passes(*compiled.program));
    }
  }

  void add_product(const Extent& rows, int64_t depth, int64_t columns,
                   const std::optional<Coding>& left, const Coding& right) {
    const Value x = left ? g.coded({rows, depth}, 1, *left, false) : g.input({rows, depth});
    const Value weights = g.coded({depth, columns}, 0, right, true);
    g.output(g.relu(g.add(op::Matmul{}, {x, weights, g.weight({columns})})));
  }

  std::vector<std::string> tiles() const { return tiles_of(g, GetParam().target); }

  void expect_dots() const {
    if (GetParam().target.isa.integer_dot()) {
      EXPECT_THAT(tiles(), Each(HasSubstr(" dot")));
    }
  }

  CodedSketch g;
};

class FloatsByCodes : public Codes {};

INSTANTIATE_TEST_SUITE_P(, Codes, testing::ValuesIn(runnable_targets()),
                         [](const auto& test) { return test.param.name; });
INSTANTIATE_TEST_SUITE_P(, FloatsByCodes, testing::ValuesIn(float_targets()),
                         [](const auto& test) { return test.param.name; });

TEST_P(FloatsByCodes, EachFormatForFewRowsAndForMany) {
  const Extent rows = g.symbol(20, 1);
  for (const FormatInfo& format : formats()) add_product(rows, 43, 67, {}, {format.format});
  check({{1}, {5}, {20}});
}

TEST_P(FloatsByCodes, GroupsWithOffsets) {
  add_product(1, 100, 19, {}, {Format::Int4, 32, true, 8});
  add_product(9, 128, 33, {}, {Format::Int4, 64, true});
  add_product(1, 192, 3, {}, {Format::Int4, 128, true});
  add_product(2, 20, 5, {}, {Format::Int8, 8});
  add_product(7, 21, 5, {}, {.has_offsets = true, .zero = -3});
  add_product(7, 32, 5, {}, {Format::Fp6, 16});
  EXPECT_THAT(tiles(), Each(HasSubstr("groups of")));
  check();
}

TEST_P(FloatsByCodes, ADepthThatIsCutIntoChunks) {
  add_product(13, 4500, 17, {}, {Format::Int4, 128, true});
  add_product(13, 4500, 17, {}, {Format::Fp6});
  EXPECT_THAT(tiles(), Each(HasSubstr("decoded once")));
  check();
}

TEST_P(FloatsByCodes, TwoOfFour) {
  for (const int rows : {1, 13}) {
    add_product(rows, 44, 19, {}, {.sparse = true});
    g.output(g.matmul(g.input({rows, 68}), g.spread(g.weight({34, 21}))));
  }
  EXPECT_THAT(tiles(), Each(HasSubstr("2:4")));
  check();
}

TEST_P(FloatsByCodes, WhatNoTileDecodesIsElementwise) {
  for (const FormatInfo& format : formats()) g.output(g.coded({9, 300}, 1, {format.format}, false));
  g.output(g.coded({8, 5}, 0, {.sparse = true}, true));
  add_product(3, 10, 5, {}, {Format::Int4, 5, true});
  add_product(3, 16, 5, {}, {.zero = 100, .is_unsigned = true});
  EXPECT_THAT(tiles(), Each(Not(HasSubstr("codes"))));
  check();
}

TEST_P(FloatsByCodes, ATableStaysEncoded) {
  const Value rows = build::broadcast(g, g.input({2, 1}, DType::I64), {2, 40});
  g.output(g.add(op::Gather{{op::Gather::indexed, 1}},
                 {g.coded({500, 40}, 1, {Format::Int4, 8, true}, true), rows}));
  const Compiled compiled = compile(g, GetParam().target);
  EXPECT_EQ(compiled.report.steps, 1);
  EXPECT_EQ(compiled.report.arena_bytes, 0);
  check();
}

TEST_P(FloatsByCodes, ProjectionsJoinWithoutBeingDecoded) {
  const Value x = g.input({3, 80});
  for (const Coding& coding : {Coding{}, {Format::Int4, 32, true}, {.sparse = true}}) {
    for (const int columns : {5, 18})
      g.output(g.matmul(x, g.coded({80, columns}, 0, coding, true)));
  }
  EXPECT_THAT(
      tiles_of(passes::join_projections(g), GetParam().target),
      testing::ElementsAre(Not(HasSubstr("codes")), HasSubstr("groups of 32"), HasSubstr("2:4")));
  check();
}

TEST_P(Codes, SumsOfBytesAreExact) {
  const Extent rows = g.symbol(9, 1);
  for (const DType dtype : {DType::I8, DType::U8}) {
    const Range range{Scalar::lowest(dtype).as_integer(), Scalar::highest(dtype).as_integer()};
    g.output(g.matmul(g.cast(g.bytes({rows, 75}, dtype, false, range), DType::I32),
                      g.cast(g.bytes({75, 35}, DType::I8, true, {-128, 127}), DType::I32)));
  }
  // The largest products, which saturate an instruction that adds pairs in 16 bits.
  g.output(g.matmul(g.cast(g.bytes({5, 4500}, DType::U8, false, {255, 255}), DType::I32),
                    g.cast(g.bytes({4500, 3}, DType::I8, false, {-128, -127}), DType::I32)));
  expect_dots();
  check({{1}, {9}});
}

TEST_P(Codes, TheLargestProductsOfFourBitsOverflowNoSumOfInt16) {
  for (const int rows : {1, 13}) {
    for (const int64_t extreme : {-128, 127}) {
      const auto codes = [&](Format format, const Shape& shape, int64_t code) {
        const Value bytes =
            g.bytes(shape, info(format).dtype, format == Format::Int4, {code, code});
        return build::decode(g, {format, bytes, g.input({})});
      };
      g.output(
          g.matmul(codes(Format::Int8, {rows, 112}, extreme), codes(Format::Int4, {112, 19}, 15)));
    }
  }
  expect_dots();
  check();
}

TEST_P(Codes, ByCodesWithZerosAndOffsets) {
  add_product(7, 40, 19, Coding{.zero = 77, .is_unsigned = true}, {});
  add_product(1, 33, 5, Coding{.has_offsets = true, .zero = -5}, {.zero = 3});
  for (const int rows : {6, 13}) add_product(rows, 44, 83, Coding{}, {.sparse = true});
  expect_dots();
  check();
}

TEST_P(Codes, ByCodesInGroups) {
  add_product(g.symbol(9, 1), 100, 19, Coding{.group = 32}, {});
  add_product(1, 160, 64, Coding{.group = 64, .zero = 9}, {Format::Int4, 32, true, 8});
  add_product(7, 4500, 3, Coding{}, {Format::Int4, 128, true});
  add_product(2, 192, 3, Coding{.group = 128}, {Format::Int4, 128, true});
  add_product(2, 128, 1, Coding{.group = 64}, {.sparse = true});
  expect_dots();
  check({{1}, {9}});
}

TEST_P(Codes, GroupsKeepTheirEpilogueWhereTheColumnsFillNoWholePanel) {
  add_product(7, 64, 67, Coding{.group = 32}, {});
  const cpu::Target& target = GetParam().target;
  const Graph main = passes::hoist(cpu::choose_algorithms(g, target), false).graph;
  EXPECT_EQ(cpu::make_plan(main, target, true).steps.back().kernel().kernel_template(),
            cpu::KernelTemplate::Product);
  check();
}

TEST_P(Codes, GroupsWithAnyNumberOfColumns) {
  const Value x = g.coded({7, 64}, 1, {.group = 32}, false);
  g.output(g.matmul(x, g.coded({64, g.symbol(70, 1)}, 0, {Format::Int4, 32, true}, false)));
  expect_dots();
  check({{1}, {64}, {70}});
}

TEST_P(Codes, GroupsOfTwoSizes) {
  add_product(2, 256, 64, Coding{.group = 32}, {.group = 64});
  add_product(2, 320, 19, Coding{.group = 64}, {Format::Int4, 128, true, 8});
  expect_dots();
  check();
}

TEST_P(Codes, TwoSetsOfScalesForOneProduct) {
  const Value x = g.coded({2, 64}, 1, {.group = 32}, false);
  const Encoded first = as_encoded(g, g.coded({64, 64}, 0, {.group = 32}, true)).value();
  Encoded second = first;
  second.scales = as_encoded(g, g.coded({64, 64}, 0, {.group = 32}, true)).value().scales;
  for (const Encoded& weights : {first, second}) g.output(g.matmul(x, build::decode(g, weights)));
  check({{}}, {.disabled_passes = {"join_projections"}});
}

TEST_P(Codes, AZeroThatIsNoCode) {
  add_product(9, 40, 5, Coding{.zero = 200}, {});
  add_product(9, 40, 5, Coding{.zero = -5, .is_unsigned = true}, {});
  check();
}

TEST_P(Codes, GroupsNeedNoFusion) {
  add_product(5, 64, 19, Coding{.group = 32}, {Format::Int4, 32, true});
  check({{}}, {.freeze = false, .disabled_passes = {"fuse"}});
}

TEST_P(Codes, Convolutions) {
  const auto convolve = [&](int64_t channels, int64_t taps, int64_t stride, int64_t groups) {
    const Value x =
        g.coded({2, channels * groups, 6, 5}, 1, {.zero = 31, .is_unsigned = true}, false);
    g.output(g.add(op::Convolution{{stride, stride}, {1, 1}, {1, 0}, {1, 2}, groups},
                   {x, g.coded({6, channels, taps, taps}, 1, {}, true)}));
  };
  convolve(19, 3, 2, 1);
  convolve(16, 1, 1, 2);
  expect_dots();
  // Too few channels for a step.
  convolve(3, 3, 1, 1);
  convolve(1, 3, 1, 6);
  check();
}

TEST_P(Codes, AStepTakesSeveralPixelsOfAPicture) {
  for (const int64_t taps : {3, 7}) {
    g.output(g.add(op::Convolution{{2, 2}, {1, 1}, {3, 1}, {2, 0}},
                   {g.coded({2, 3, 13, 14}, 1, {.zero = 5}, false),
                    g.coded({20, 3, taps, taps}, 1, {}, true)}));
  }
  if (GetParam().target.isa.integer_dot().value_or(DType::I16) != DType::I16) expect_dots();
  check();
}

TEST_P(Codes, ADepthwiseConvolutionPadsBytes) {
  const Value images = g.coded({2, 40, 30, 30}, 1, {.is_unsigned = true}, false);
  g.output(g.add(op::Convolution{{1, 2}, {1, 1}, {2, 2}, {2, 2}, 40},
                 {images, g.weight({40, 1, 5, 5})}));
  EXPECT_LT(compile(g, GetParam().target).report.arena_bytes, 2 * (2 * 40 * 34 * 34));
  check();
}

TEST_P(Codes, ManyRowsTakeTheWidestInstruction) {
  const Extent rows = g.symbol(70, 1);
  add_product(rows, 200, 83, Coding{.zero = 3}, {});
  add_product(rows, 192, 64, Coding{.group = 96}, {});
  add_product(rows, 160, 35, Coding{.group = 32}, {Format::Int4, 32, true, 8});
  add_product(16, 96, 130, Coding{}, {.sparse = true});
  add_product(67, 4500, 70, Coding{}, {});
  const Value images = g.coded({2, 16, 9, 8}, 1, {.is_unsigned = true}, false);
  g.output(g.add(op::Convolution{{1, 1}, {2, 2}, {1, 0}, {1, 2}},
                 {images, g.coded({20, 16, 3, 3}, 1, {}, true)}));
  if (const auto widest = GetParam().target.fastest(DType::I8)) {
    const std::array words{" dot", "in blocks", "on AMX"};
    EXPECT_THAT(tiles(), Each(HasSubstr(words.at(static_cast<size_t>(widest->unit)))));
  }
  check({{1}, {17}, {70}});
}

TEST_P(Codes, OneRowTakesADotProduct) {
  add_product(1, 64, 64, Coding{}, {});
  EXPECT_THAT(tiles(), Each(Not(testing::ContainsRegex("in blocks|on AMX"))));
}

TEST_P(Codes, Bfloat16) {
  // Integers this small are exact in bfloat16, which the reference does not round to.
  const auto half = [&](const Shape& shape, bool is_weight) {
    const Value exact = g.cast(g.bytes(shape, DType::I32, is_weight, {-99, 99}), DType::BF16);
    return g.cast(exact, DType::F32);
  };
  for (const int rows : {1, 13, 37})
    g.output(g.matmul(half({rows, 37}, false), half({37, 67}, true)));
  g.output(g.add(op::Convolution{{1, 1}, {1, 1}, {1, 1}, {1, 1}},
                 {half({1, 9, 4, 6}, false), half({7, 9, 2, 2}, true)}));
  if (GetParam().target.fastest(DType::BF16)) {
    EXPECT_THAT(tiles(), Each(HasSubstr("bfloat16 dot")));
  }
  check();
}

TEST(Encode, GivesTheNearestCodeWithTiesToEven) {
  for (const FormatInfo& format : formats()) {
    std::map<double, int64_t> codes;
    const int64_t first = format.dtype == DType::I8 ? -128 : 0;
    for (int64_t code = first; code < first + (1 << format.bits); ++code) {
      const double number = reference::value_of(format, code);
      if (std::abs(number) <= std::max(format.highest, -format.lowest)) codes.emplace(number, code);
    }
    std::vector<float> numbers{-1e30F, 1e30F};
    std::vector<double> expected{format.lowest, format.highest};
    for (auto low = codes.begin(), high = std::next(low); high != codes.end(); ++low, ++high) {
      const auto tie = static_cast<float>((low->first + high->first) / 2);
      numbers.insert(numbers.end(), {std::nextafter(tie, -1e9F), tie, std::nextafter(tie, 1e9F)});
      expected.insert(expected.end(),
                      {low->first, (low->second % 2 == 0 ? low : high)->first, high->first});
    }
    Sketch g;
    const Value encoded = build::encode(g, format.format, g.input({std::ssize(numbers)}));
    g.output(build::decode(g, {format.format, encoded, g.constant(1)}));
    std::vector<float> results(numbers.size());
    compile(g, cpu::host_target())
        .program->run(*std::make_unique<cpu::Device>(),
                      {{},
                       std::vector<runtime::Argument>{{numbers.data()}},
                       std::vector<void*>{results.data()}});
    EXPECT_EQ(std::vector<double>(results.begin(), results.end()), expected) << format.name;
  }
}

}  // namespace
}  // namespace vitrify

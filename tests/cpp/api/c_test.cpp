#include <gmock/gmock.h>
#include <unistd.h>
#include <vitrify/vitrify.h>

#include <array>
#include <cstddef>
#include <cstdio>
#include <fstream>
#include <string>

#include "programs.h"

namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

using Outcome = std::pair<vitrify_code, std::string>;

Outcome outcome(vitrify_error* error) {
  Outcome result{vitrify_error_code(error), vitrify_error_message(error)};
  vitrify_error_free(error);
  return result;
}

auto succeeds() { return Pair(VITRIFY_OK, "no error"); }
auto is_invalid(const char* words) { return Pair(VITRIFY_INVALID_ARGUMENT, HasSubstr(words)); }

// Compiled callers hold these numbers, so none may ever change.
TEST(Abi, NumbersAndLayoutsAreFixed) {
  EXPECT_THAT((std::array{VITRIFY_OK, VITRIFY_INVALID_ARGUMENT, VITRIFY_BAD_FILE,
                          VITRIFY_SYSTEM_ERROR, VITRIFY_OUT_OF_MEMORY, VITRIFY_INDEX_OUT_OF_RANGE,
                          VITRIFY_DIVISION_BY_ZERO, VITRIFY_UNSUPPORTED, VITRIFY_INTERNAL_ERROR}),
              ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 8));
  EXPECT_THAT((std::array{VITRIFY_BOOL, VITRIFY_UINT8, VITRIFY_INT8, VITRIFY_INT16, VITRIFY_INT32,
                          VITRIFY_INT64, VITRIFY_FLOAT16, VITRIFY_BFLOAT16, VITRIFY_FLOAT32,
                          VITRIFY_FLOAT64}),
              ElementsAre(1, 2, 3, 4, 5, 6, 7, 8, 9, 10));
  EXPECT_THAT((std::array{offsetof(vitrify_tensor, data), offsetof(vitrify_tensor, dtype),
                          offsetof(vitrify_tensor, rank), offsetof(vitrify_tensor, shape),
                          offsetof(vitrify_tensor, byte_strides), sizeof(vitrify_tensor)}),
              ElementsAre(0, 8, 12, 16, 24, 32));
  EXPECT_THAT((std::array{offsetof(vitrify_port, name), offsetof(vitrify_port, dtype),
                          offsetof(vitrify_port, rank), offsetof(vitrify_port, min_shape),
                          offsetof(vitrify_port, opt_shape), offsetof(vitrify_port, max_shape),
                          offsetof(vitrify_port, dimensions), offsetof(vitrify_port, is_written)}),
              ElementsAre(0, 8, 12, 16, 24, 32, 40, 48));
  EXPECT_THAT((std::array{offsetof(vitrify_options, size), offsetof(vitrify_options, threads)}),
              ElementsAre(0, 4));
}

TEST(Abi, EachDtypeHasItsNameAndSize) {
  std::string all;
  for (vitrify_dtype dtype = VITRIFY_BOOL; dtype <= VITRIFY_FLOAT64; ++dtype) {
    all += vitrify_dtype_name(dtype) + (":" + std::to_string(vitrify_dtype_size(dtype)) + " ");
  }
  EXPECT_EQ(all,
            "bool:1 uint8:1 int8:1 int16:2 int32:4 int64:8 float16:2 bfloat16:2 float32:4 "
            "float64:8 ");
  EXPECT_EQ(vitrify_dtype_name(0), nullptr);
  EXPECT_EQ(vitrify_dtype_size(-1), 0);
}

TEST(Load, NamesWhatIsWrongWithAFile) {
  int placeholder = 0;
  auto* program = reinterpret_cast<vitrify_program*>(&placeholder);
  EXPECT_THAT(outcome(vitrify_load("missing.vitrify", nullptr, &program)),
              Pair(VITRIFY_SYSTEM_ERROR, HasSubstr("missing.vitrify")));
  EXPECT_EQ(program, nullptr);
  const std::string bytes = programs::linear();
  EXPECT_THAT(outcome(vitrify_load_bytes(bytes.data(), bytes.size() - 1, nullptr, &program)),
              Pair(VITRIFY_BAD_FILE, HasSubstr("truncated")));
  EXPECT_THAT(outcome(vitrify_load_bytes(nullptr, 0, nullptr, &program)),
              Pair(VITRIFY_BAD_FILE, HasSubstr("empty")));
  EXPECT_THAT(outcome(vitrify_load_bytes(nullptr, 1, nullptr, &program)), is_invalid("'data'"));
  EXPECT_THAT(outcome(vitrify_load(nullptr, nullptr, &program)), is_invalid("'path'"));
  EXPECT_THAT(outcome(vitrify_load("x", nullptr, nullptr)), is_invalid("'program'"));
}

/// Loads from a file, which is gone by the time of the calls.
class Linear : public testing::Test {
 protected:
  void SetUp() override {
    const std::string path = testing::TempDir() + "linear-" + std::to_string(getpid());
    std::ofstream(path) << programs::linear();
    ASSERT_THAT(outcome(vitrify_load(path.c_str(), nullptr, &program)), succeeds());
    std::remove(path.c_str());
  }
  void TearDown() override { vitrify_program_free(program); }

  Outcome run(const vitrify_options* options = nullptr) {
    return outcome(vitrify_run(program, &input, 1, outputs.data(), 2, options));
  }

  vitrify_program* program = nullptr;
  std::array<float, 4> x{1, 0, 1, 2};
  std::array<float, 6> y{};
  float total = 0;
  std::array<int64_t, 2> x_shape{2, 2};
  std::array<int64_t, 2> y_shape{2, 3};
  vitrify_tensor input{x.data(), VITRIFY_FLOAT32, 2, x_shape.data(), nullptr};
  std::array<vitrify_tensor, 2> outputs{{{y.data(), VITRIFY_FLOAT32, 2, y_shape.data(), nullptr},
                                         {&total, VITRIFY_FLOAT32, 0, nullptr, nullptr}}};
};

TEST_F(Linear, Runs) {
  ASSERT_THAT(run(), succeeds());
  EXPECT_THAT(y, ElementsAre(11, 22, 33, 19, 32, 45));
  EXPECT_EQ(total, 162);
}

TEST_F(Linear, FollowsStridesOfEitherSign) {
  const std::array<int64_t, 2> rows_reversed{-8, 4};
  const std::array<int64_t, 2> column_major{4, 8};
  input.data = &x[2];
  input.byte_strides = rows_reversed.data();
  outputs[0].byte_strides = column_major.data();
  ASSERT_THAT(run(), succeeds());
  EXPECT_THAT(y, ElementsAre(19, 11, 32, 22, 45, 33));
}

TEST_F(Linear, WritesOverItsInput) {
  y = {1, 0, 1, 2};
  input.data = y.data();
  ASSERT_THAT(run(), succeeds());
  EXPECT_THAT(y, ElementsAre(11, 22, 33, 19, 32, 45));
}

TEST_F(Linear, GivesShapesWithoutElements) {
  x_shape[0] = 7;
  input.data = nullptr;
  EXPECT_THAT(outcome(vitrify_output_shape(program, &input, 1, 0, y_shape.data())), succeeds());
  EXPECT_THAT(y_shape, ElementsAre(7, 3));
  EXPECT_THAT(outcome(vitrify_output_shape(program, &input, 1, 1, nullptr)), succeeds());
  EXPECT_THAT(outcome(vitrify_output_shape(program, &input, 1, 0, nullptr)), is_invalid("'shape'"));
  EXPECT_THAT(outcome(vitrify_output_shape(program, &input, 1, 2, nullptr)),
              is_invalid("no output 2"));
  EXPECT_EQ(vitrify_input(program, 1), nullptr);
  EXPECT_EQ(vitrify_output(program, 2), nullptr);
}

TEST_F(Linear, RefusesABadTensorByName) {
  const auto spoilt = [&](auto member, auto value) {
    vitrify_tensor changed = input;
    changed.*member = value;
    return outcome(vitrify_run(program, &changed, 1, outputs.data(), 2, nullptr));
  };
  const std::array<int64_t, 2> too_large{65, 2};
  const std::array<int64_t, 2> negative{-1, 2};
  for (const Outcome& each :
       {spoilt(&vitrify_tensor::dtype, 0), spoilt(&vitrify_tensor::dtype, VITRIFY_INT32),
        spoilt(&vitrify_tensor::rank, 1), spoilt(&vitrify_tensor::rank, -1),
        spoilt(&vitrify_tensor::rank, INT32_MAX), spoilt(&vitrify_tensor::data, nullptr),
        spoilt(&vitrify_tensor::shape, nullptr), spoilt(&vitrify_tensor::shape, too_large.data()),
        spoilt(&vitrify_tensor::shape, negative.data())}) {
    EXPECT_THAT(each, is_invalid("input 'x'"));
  }
  y_shape[0] = 1;
  EXPECT_THAT(run(), is_invalid("output 'y'"));
  EXPECT_THAT(y, testing::Each(0));
}

TEST_F(Linear, RefusesWrongCountsAndNullPointers) {
  EXPECT_THAT(outcome(vitrify_run(program, &input, 0, outputs.data(), 2, nullptr)),
              is_invalid("1 input (x)"));
  EXPECT_THAT(outcome(vitrify_run(program, &input, 1, outputs.data(), 1, nullptr)),
              is_invalid("2 outputs (y, total)"));
  EXPECT_THAT(outcome(vitrify_run(program, nullptr, 1, outputs.data(), 2, nullptr)),
              is_invalid("inputs is NULL"));
  EXPECT_THAT(outcome(vitrify_run(nullptr, &input, 1, outputs.data(), 2, nullptr)),
              is_invalid("'program'"));
  EXPECT_THAT(outcome(vitrify_reset_state(nullptr)), is_invalid("'program'"));
  EXPECT_EQ(vitrify_input_count(nullptr), 0);
}

TEST_F(Linear, TakesALaterReleasesOptionsUnlessTheyAskForMore) {
  struct {
    vitrify_options known = VITRIFY_OPTIONS_INIT;
    int64_t unknown = 0;
  } later;
  later.known.size = sizeof later;
  EXPECT_THAT(run(&later.known), succeeds());
  later.unknown = 1;
  EXPECT_THAT(run(&later.known), Pair(VITRIFY_UNSUPPORTED, HasSubstr(vitrify_version())));

  const vitrify_options zeroed{};
  EXPECT_THAT(run(&zeroed), is_invalid("VITRIFY_OPTIONS_INIT"));
  const vitrify_options negative{sizeof(vitrify_options), -1};
  EXPECT_THAT(run(&negative), is_invalid("-1 threads"));
}

TEST_F(Linear, ChangesNothingIfARefitFails) {
  std::array<float, 3> bias{};
  const int64_t length = 3;
  const vitrify_tensor tensor{bias.data(), VITRIFY_FLOAT32, 1, &length, nullptr};
  const auto refit_bias_and = [&](const char* other) {
    const std::array names{"bias", other};
    const std::array tensors{tensor, tensor};
    return outcome(vitrify_refit(program, names.data(), tensors.data(), 2, nullptr));
  };
  EXPECT_THAT(refit_bias_and("wieght"), is_invalid("did you mean 'weight'"));
  EXPECT_THAT(refit_bias_and("weight"), is_invalid("float32[2, 3]"));
  EXPECT_THAT(refit_bias_and("bias"), is_invalid("twice"));
  EXPECT_THAT(refit_bias_and(nullptr), is_invalid("NULL"));
  ASSERT_THAT(run(), succeeds());
  EXPECT_EQ(total, 162);
}

}  // namespace

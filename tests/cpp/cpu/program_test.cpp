// Programs whose kernels are written in C++, so that the tests can watch them run.

#include "runtime/program.h"

#include <gmock/gmock.h>

#include <array>
#include <thread>

#include "../graph/sketch.h"
#include "base/error.h"
#include "base/fault.h"
#include "cpu/device/device.h"
#include "cpu/device/launch.h"
#include "cpu/device/memory.h"

namespace vitrify::cpu {
namespace {

using runtime::Argument;
using runtime::Executable;
using runtime::forget_weights;
using runtime::prepared_bytes;
using runtime::Program;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

std::atomic<int> preparations{0};

void double_first(void* const* buffers, const int64_t*, int64_t, void*, uint32_t*, int64_t) {
  ++preparations;
  *static_cast<float*>(buffers[1]) = 2 * *static_cast<const float*>(buffers[0]);
}

/// Reports a fault for a negative number.
void copy_first(void* const* buffers, const int64_t*, int64_t, void*, uint32_t* faults, int64_t) {
  const float first = *static_cast<float*>(buffers[1]) = *static_cast<const float*>(buffers[0]);
  if (first < 0) *faults |= static_cast<uint32_t>(Fault::DivisionByZero);
}

/// One task of `function`, from the last input to the output.
std::shared_ptr<const Executable> single_step(Sketch graph, cpu::KernelFunction function) {
  graph.output(graph.constant(0));
  const int last = static_cast<int>(graph.inputs().size()) - 1;
  const auto kernel = std::make_shared<CompiledKernel>();
  kernel->code = std::make_shared<Code>(function);
  kernel->tasks = 1;
  return std::make_shared<Executable>(
      runtime::Interface::of(graph),
      std::vector<Buffer>{{Buffer::Kind::Input, last, 0}, {Buffer::Kind::Output, 0, 0}},
      std::vector<runtime::Command>{{runtime::command::Run{kernel}, {0, 1}, {0, 0}}});
}

class Preparing : public testing::Test {
 protected:
  static constexpr int length = 4096;

  Preparing() { preparations = 0; }
  ~Preparing() override { forget_weights(memory.data(), sizeof memory); }

  /// Gives twice the first element of its weight, which it prepares.
  static Program program(std::string_view transform = "double") {
    Sketch source;
    source.weight({length});
    Sketch main = source;
    main.weight({});
    return {source,
            single_step(main, copy_first),
            {{digest(transform), single_step(source, double_first), {0}, sizeof(float)}}};
  }

  static float run(const Program& program, const float* weight, uint64_t version = 0,
                   std::vector<int>* prepared_from = nullptr) {
    float result = 0;
    const std::array<Argument, 1> inputs{{{weight, version}}};
    const std::array<void*, 1> outputs{&result};
    Device device;
    const std::vector<int> sources = program.run(device, {{}, inputs, outputs});
    if (prepared_from != nullptr) *prepared_from = sources;
    return result;
  }

  std::array<float, size_t{2} * length> memory{};
  float* first = memory.data();
  float* second = first + length;
};

TEST_F(Preparing, AreMadeOnceForAllProgramsWithTheSameRecipe) {
  *first = 3;
  std::vector<int> sources;
  EXPECT_EQ(run(program(), first, 0, &sources), 6);
  EXPECT_THAT(sources, ElementsAre(0));
  EXPECT_EQ(run(program(), first, 0, &sources), 6);
  EXPECT_THAT(sources, IsEmpty());
  EXPECT_EQ(preparations, 1);
  run(program("another"), first);
  EXPECT_EQ(preparations, 2);
}

TEST_F(Preparing, AreKeptForEachInstance) {
  *first = 3;
  *second = 4;
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(run(program(), first), 6);
    EXPECT_EQ(run(program(), second), 8);
  }
  EXPECT_EQ(preparations, 2);
}

TEST_F(Preparing, AreReplacedWhenTheVersionChanges) {
  run(program(), first, 1);
  const size_t bytes = prepared_bytes();
  *first = 5;
  EXPECT_EQ(run(program(), first, 2), 10);
  run(program(), first, 2);
  EXPECT_EQ(preparations, 2);
  EXPECT_EQ(prepared_bytes(), bytes);
}

TEST_F(Preparing, AreForgottenWithTheirSourceAlone) {
  const size_t bytes = prepared_bytes();
  run(program(), first);
  run(program(), second);
  forget_weights(first, length * sizeof(float));
  EXPECT_EQ(prepared_bytes(), bytes + sizeof(float));
  run(program(), second);
  EXPECT_EQ(preparations, 2);
  run(program(), first);
  EXPECT_EQ(preparations, 3);
}

TEST_F(Preparing, DoNotOutliveTheFailedCallThatMadeThem) {
  const size_t bytes = prepared_bytes();
  *first = -1;
  EXPECT_THAT([&] { run(program(), first); }, ThrowsMessage<Error>(HasSubstr("divided by zero")));
  EXPECT_EQ(prepared_bytes(), bytes);
}

TEST_F(Preparing, AreMadeOnceWhenThreadsRace) {
  *first = 3;
  const Program shared = program();
  std::vector<std::jthread> threads;
  for (int i = 0; i < 6; ++i) threads.emplace_back([&] { EXPECT_EQ(run(shared, first), 6); });
  threads.clear();
  EXPECT_EQ(preparations, 1);
}

TEST(Executable, ChecksTheSizesOfEveryCall) {
  Sketch g;
  const Extent size = g.symbol(4, 2, 100);
  g.require_less_equal(size, 10, "the table of positions");
  g.input({size});
  const auto executable = single_step(g, copy_first);
  float element = 1;
  const auto call = [&](const Integers& sizes, size_t inputs = 1, size_t outputs = 1) {
    return [=, &element] {
      Device device;
      executable->run(device, sizes, std::vector<const void*>(inputs, &element),
                      std::vector<void*>(outputs, &element));
    };
  };
  EXPECT_NO_THROW(call({10})());
  for (int repeat = 0; repeat < 2; ++repeat) {
    EXPECT_THAT(call({11}), ThrowsMessage<Error>(HasSubstr("the table of positions")));
  }
  EXPECT_THAT(call({1}), ThrowsMessage<Error>(HasSubstr("below its least of 2")));
  EXPECT_THAT(call({101}), ThrowsMessage<Error>(HasSubstr("above its most of 100")));
  EXPECT_THAT(call({}), ThrowsMessage<Error>(HasSubstr("0 sizes were given")));
  EXPECT_THAT(call({4}, 2), ThrowsMessage<Error>(HasSubstr("2 inputs were given")));
  EXPECT_THAT(call({4}, 1, 0), ThrowsMessage<Error>(HasSubstr("0 outputs were given")));
}

/// Counts a run of `task`, and reports a fault if a task of the launch before has not run yet.
void count_task(void* const* buffers, const int64_t*, int64_t task, void*, uint32_t* faults,
                int64_t) {
  const auto& earlier = *static_cast<const std::vector<int>*>(buffers[0]);
  if (std::ranges::count(earlier, 0) > 0) std::atomic_ref(*faults).store(1);
  std::this_thread::yield();
  ++static_cast<std::vector<int>*>(buffers[1])->at(task);
}

TEST(Launches, EachTaskRunsOnceAndAfterAllOfTheLaunchBefore) {
  for (const int threads : {1, 2, 5}) {
    std::vector<std::vector<int>> runs;
    for (const int tasks : {0, 7, 1, 64, 3, 0, 5}) runs.emplace_back(tasks);
    std::vector<void*> slots;
    for (std::vector<int>& each : runs) slots.push_back(&each);
    std::vector<Launch> launches;
    for (size_t i = 1; i < runs.size(); ++i) {
      launches.push_back({count_task, &slots[i - 1], std::ssize(runs[i])});
    }
    EXPECT_EQ(run_launches(launches, nullptr, {nullptr, 0}, threads), 0U);
    EXPECT_THAT(runs, testing::Each(testing::Each(1)));
  }
}

TEST(Block, StartsACacheLineAndHoldsItsBytes) {
  for (const size_t bytes : {1, 1000, 70000, 5 << 20}) {
    const Block block(bytes);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(block.data()) % cache_line_bytes, 0U);
    EXPECT_GE(block.size(), bytes);
    std::fill_n(block.data(), bytes, std::byte{1});
  }
}

}  // namespace
}  // namespace vitrify::cpu

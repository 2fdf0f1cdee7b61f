#include "cpu/peaks.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"
#include "codegen/arithmetic.h"
#include "cpu/device/launch.h"
#include "cpu/device/loader.h"
#include "cpu/device/memory.h"
#include "cpu/emit/builder.h"

namespace vitrify::cpu {
namespace {

/// Independent sums: enough to fill two pipelines, and few enough for sixteen registers.
constexpr int chains = 12;
/// A few milliseconds each: longer than waking the threads, and shorter than a time slice.
constexpr int64_t trips_in_a_run = 1 << 20;
constexpr int64_t bytes_in_a_run = 64 << 20;
/// One stream leaves a core's requests to memory waiting on each other.
constexpr int streams = 4;
constexpr int runs = 8;

/// Makes the sums the kernel's result, so that none is optimised away.
void keep(Builder& builder, const codegen::Values& sums) {
  const int lanes = sums.front().lanes;
  for (int64_t i = 0; const codegen::Value& sum : sums) {
    builder.store(builder.scratch(sum.dtype, 0) + i++ * lanes, sum);
  }
}

/// The least time that one task for each thread takes.
double best_seconds(Builder& builder, int threads, void* memory, const int64_t* sizes) {
  require(threads > 0, "a measurement needs a thread");
  const int64_t scratch_bytes = chains * cache_line_bytes;
  const Block scratch(scratch_bytes * threads);
  const std::shared_ptr<const Code> code = load(builder.finish()).code;
  const std::vector<Launch> launches(runs, {code->function, &memory, threads});
  std::array<double, runs> seconds{};
  run_launches(launches, sizes, {scratch.data(), scratch_bytes}, threads, seconds);
  // The first may have begun before the thread that holds the clock.
  return std::ranges::min(std::span(seconds).subspan(1));
}

}  // namespace

double measure_peak_flops(const Target& target, int threads) {
  const int lanes = target.lanes(DType::F32);
  // Each sum tends to 2, so none overflows or becomes subnormal.
  std::vector<float> numbers(chains * lanes, 1);
  numbers.resize((chains + 1) * lanes, 0.5);
  Builder builder(target);
  const auto load = [&](int64_t i) {
    return builder.load(builder.buffer(0, DType::F32, true) + i * lanes, lanes);
  };
  codegen::Values initial;
  while (initial.size() < chains) initial.push_back(load(std::ssize(initial)));
  const codegen::Value half = load(chains);
  keep(builder, builder.loop(builder.index(0), builder.index(trips_in_a_run), 1, initial,
                             [&](const codegen::Value& /*trip*/, codegen::Values sums) {
                               for (codegen::Value& sum : sums)
                                 sum = mul_add(sum, half, initial[0]);
                               return sums;
                             }));
  return 2.0 * chains * lanes * trips_in_a_run * threads /
         best_seconds(builder, threads, numbers.data(), nullptr);
}

double measure_bandwidth(const Target& target, int threads, int64_t bytes) {
  require(threads > 0 && bytes > 0, "a measurement needs a thread and some memory");
  const int lanes = target.lanes(DType::I32);
  const int64_t line = cache_line_bytes / size_in_bytes(DType::I32);
  // An odd number of lines in each stream keeps them from evicting one another.
  const int64_t lines = (bytes / cache_line_bytes / streams / threads) | 1;
  const Block block(lines * cache_line_bytes * streams * threads);
  std::memset(block.data(), 1, block.size());
  const std::array<int64_t, 2> sizes{lines * line,
                                     std::max<int64_t>(bytes_in_a_run * threads / block.size(), 1)};

  Builder builder(target);
  const codegen::Value length = builder.size(0);
  const codegen::Pointer own =
      builder.buffer(0, DType::I32, true) + builder.task() * length * streams;
  const auto read_line = [&](const codegen::Value& at, codegen::Values sums) {
    for (int stream = 0; stream < streams; ++stream) {
      for (int64_t lane = 0; lane < line; lane += lanes) {
        sums[stream] = sums[stream] + builder.load(own + (length * stream + at + lane), lanes);
      }
    }
    return sums;
  };
  const codegen::Values zeros(streams, builder.constant(Scalar::integer(DType::I32, 0), lanes));
  keep(builder, builder.loop(builder.index(0), builder.size(1), 1, zeros,
                             [&](const codegen::Value& /*pass*/, const codegen::Values& sums) {
                               return builder.loop(builder.index(0), length, line, sums, read_line);
                             }));
  return static_cast<double>(block.size() * sizes[1]) /
         best_seconds(builder, threads, block.data(), sizes.data());
}

}  // namespace vitrify::cpu

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <chrono>
#include <cstring>
#include <fstream>
#include <random>
#include <utility>

#include "arguments.h"
#include "call.h"
#include "commands.h"
#include "cpu/device/parallel.h"
#include "text.h"

namespace vitrify::run {
namespace {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

struct Figures {
  int threads;
  std::string device;
  double opening_seconds;
  double loading_seconds;  ///< Opening included.
  CompileReport report;
  int64_t prepared_bytes;
  int64_t loaded_resident_bytes;
  int64_t running_resident_bytes;
  double first_seconds;
  std::vector<double> seconds;  ///< Of each later call, ascending.

  double quantile(double fraction) const {
    return seconds[static_cast<size_t>(fraction * static_cast<double>(seconds.size()))];
  }
};

int64_t resident_bytes() {
  int64_t mapped_pages = 0;
  int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGESIZE);
}

/// From "8x3x224x224".
Integers parse_shape(std::string_view text) {
  Integers shape;
  for (size_t start = 0, stop = 0; stop < text.size(); start = stop + 1) {
    stop = std::min(text.find('x', start), text.size());
    const auto [end, error] =
        std::from_chars(text.data() + start, text.data() + stop, shape.emplace_back());
    if (error != std::errc() || end != text.data() + stop || shape.back() < 0) {
      misuse("a shape is written as 8x3x224x224, unlike '{}'", text);
    }
  }
  return shape;
}

/// Floats of either sign, from 0.5 to 1 in magnitude: none is denormal, which would be slow. Other
/// elements are 1, which is a valid index and divisor, and hides nothing as a mask.
uint64_t make_up_element(DType dtype, uint64_t random) {
  switch (dtype) {
    case DType::F16: return 0x3800 | (random & 0x83ff);
    case DType::BF16: return 0x3f00 | (random & 0x807f);
    case DType::F32: return 0x3f00'0000 | (random & 0x807f'ffff);
    case DType::F64: return 0x3fe0'0000'0000'0000 | (random & 0x800f'ffff'ffff'ffff);
    default: return 1;
  }
}

void make_up(const file::Array& array, std::mt19937_64& random) {
  static_assert(std::endian::native == std::endian::little);
  const size_t width = size_in_bytes(array.dtype);
  auto* data = static_cast<std::byte*>(array.view().data);
  for (size_t start = 0; start < array.bytes.size(); start += width) {
    const uint64_t element = make_up_element(array.dtype, random());
    std::memcpy(data + start, &element, width);
  }
}

std::vector<file::Array> gather_inputs(const BenchCommand& command, const file::Archive& archive,
                                       const deploy::Signature& signature) {
  const Ports ports = signature.inputs();
  const std::vector<std::optional<file::Array>> given = given_inputs(command, archive, signature);
  std::vector<Integers> shapes(ports.size());
  for (size_t i = 0; i < ports.size(); ++i) {
    if (given[i]) shapes[i] = given[i]->shape;
  }
  for (const std::string& text : command.shapes) {
    const auto [port, shape] = split_argument(text, ports, "input");
    if (!port) misuse("--shape takes NAME=SHAPE, unlike '{}'", text);
    if (given[*port]) misuse("input '{}' is given both a file and a shape", ports[*port].name);
    shapes[*port] = parse_shape(shape);
  }
  const Integers sizes = signature.sizes_beside(shapes);
  std::vector<file::View> types;
  for (size_t i = 0; i < ports.size(); ++i) {
    if (shapes[i].empty()) shapes[i] = file::evaluate(ports[i].type.shape, sizes);
    types.push_back(given[i] ? given[i]->view() : file::View{ports[i].type.dtype, shapes[i]});
  }
  signature.bind(types);  // A shape that is out of range may be too large to fill.

  std::mt19937_64 random;  // NOLINT(bugprone-random-generator-seed): each run gets the same inputs
  std::vector<file::Array> inputs;
  for (size_t i = 0; i < ports.size(); ++i) {
    inputs.push_back(given[i] ? *given[i] : deploy::allocate(types[i].dtype, types[i].shape));
    if (!given[i]) make_up(inputs.back(), random);
  }
  return inputs;
}

/// Each call starts from the same state, so that a cache which it fills cannot overflow.
double time_call(Call& call, deploy::Model& model, int threads) {
  model.reset_state();
  call.restore();
  const Stopwatch stopwatch;
  call.run(model, threads);
  return stopwatch.seconds();
}

void print_json(const Figures& figures) {
  std::string text =
      fmt::format(R"({{"device": "{}", "isa": "{}")", figures.device, cpu::host_target().isa.name);
  const auto add = [&](std::string_view key, auto value) {
    text += fmt::format(R"(, "{}": {})", key, value);
  };
  add("threads", figures.threads);
  add("load_seconds", figures.loading_seconds);
  add("kernels", figures.report.kernels);
  add("kernels_compiled", figures.report.kernels_compiled);
  add("first_call_seconds", figures.first_seconds);
  add("calls", figures.seconds.size());
  add("min_seconds", figures.seconds.front());
  add("median_seconds", figures.quantile(0.5));
  add("p99_seconds", figures.quantile(0.99));
  add("prepared_bytes", figures.prepared_bytes);
  add("arena_bytes", figures.report.arena_bytes);
  add("resident_bytes_after_load", figures.loaded_resident_bytes);
  add("resident_bytes_after_first_call", figures.running_resident_bytes);
  fmt::print("{}}}\n", text);
}

void print_table(const Figures& figures, Ports ports, const Call& call) {
  for (size_t i = 0; i < ports.size(); ++i) {
    const file::Array& input = call.inputs()[i];
    fmt::print("input       {}: {}\n", ports[i].name, file::describe(input.dtype, input.shape));
  }
  const CompileReport& report = figures.report;
  if (figures.device == "cpu") {
    fmt::print("processor   {}, {}\n", cpu::host_target().isa.name,
               describe_count(figures.threads, "thread"));
  } else {
    fmt::print("device      {}, with the copies of inputs and outputs in each call\n",
               figures.device);
  }
  fmt::print("load        {}, of which {} to verify and {} to compile\n",
             describe_seconds(figures.loading_seconds), describe_seconds(figures.opening_seconds),
             describe_seconds(report.seconds));
  fmt::print("kernels     {}, of which {} came from the cache\n", report.kernels,
             report.kernels - report.kernels_compiled);
  fmt::print("first call  {}\n", describe_seconds(figures.first_seconds));
  fmt::print("later ones  {} median, {} least, {} at the 99th percentile, in {}\n",
             describe_seconds(figures.quantile(0.5)), describe_seconds(figures.seconds.front()),
             describe_seconds(figures.quantile(0.99)),
             describe_count(std::ssize(figures.seconds), "call"));
  fmt::print("memory      {} of prepared weights, {} of arena at the optimal shapes\n",
             describe_bytes(figures.prepared_bytes), describe_bytes(report.arena_bytes));
  fmt::print("resident    {} after loading, {} after the first call\n",
             describe_bytes(figures.loaded_resident_bytes),
             describe_bytes(figures.running_resident_bytes));
}

}  // namespace

void execute(const BenchCommand& command) {
  Figures figures{.threads = command.threads > 0 ? command.threads : cpu::available_threads()};
  const Stopwatch opening;
  file::Archive archive = open_entry(command);
  const deploy::Signature signature(archive);
  figures.opening_seconds = opening.seconds();
  Call call(signature, gather_inputs(command, archive, signature));

  const Stopwatch loading;
  deploy::Model model(std::move(archive), figures.threads, command.device);
  figures.device = model.site().name();
  figures.loading_seconds = figures.opening_seconds + loading.seconds();
  figures.loaded_resident_bytes = resident_bytes();
  figures.report = model.report();
  figures.prepared_bytes = model.prepared_bytes();

  if (command.seed) model.seed(*command.seed);
  figures.first_seconds = time_call(call, model, figures.threads);
  figures.running_resident_bytes = resident_bytes();
  const Stopwatch calling;
  do {
    figures.seconds.push_back(time_call(call, model, figures.threads));
  } while (command.calls > 0 ? std::ssize(figures.seconds) < command.calls
                             : calling.seconds() < command.seconds);
  std::ranges::sort(figures.seconds);

  if (command.as_json) return print_json(figures);
  print_table(figures, signature.inputs(), call);
}

}  // namespace vitrify::run

// A program is kept as numbers: its kernels, its executables with the inner ones first, and its
// preparations. Each refers to the earlier ones by position.

#include "compiler/program_cache.h"

#include <chrono>

#include "base/checked.h"
#include "base/disk_cache.h"
#include "base/extent_codec.h"
#include "base/text.h"
#include "compiler/kernel_table.h"
#include "cpu/device/device.h"
#include "graph/print.h"

namespace vitrify {
namespace {

namespace command = runtime::command;
using runtime::Executable;

/// Each `put` has its `get` in `Reader`.
class Writer {
 public:
  std::string write(const runtime::Program& program) && {
    const int64_t main = position_of(program.main());
    for (const runtime::PreparedWeight& each : program.preparations())
      position_of(*each.executable);
    put(kernels_.size());
    for (const runtime::CompiledKernel* kernel : kernels_) {
      put(static_cast<const cpu::CompiledKernel*>(kernel)->key, kernel->text, kernel->tasks,
          kernel->scratch_bytes, kernel->multiply_adds);
    }
    put(executables_.size());
    for (const Executable* each : executables_) {
      const auto& [symbols, checks, inputs, output_bytes] = each->interface();
      put(symbols, std::vector<std::pair<Extent, std::string>>(checks.begin(), checks.end()),
          inputs, output_bytes, each->buffers(), each->commands());
    }
    put(main, program.preparations().size());
    for (const runtime::PreparedWeight& each : program.preparations())
      put(each.transform, position_of(*each.executable), each.sources, each.bytes);
    return std::string(bytes_of(numbers_));
  }

 private:
  int64_t position_of(const Executable& executable) {
    if (positions_.contains(&executable)) return positions_[&executable];
    for (const runtime::Command& each : executable.commands()) {
      for (const auto& region : runtime::regions_of(each)) position_of(*region);
      const auto* run = std::get_if<command::Run>(&each.action);
      if (run && positions_.emplace(run->kernel.get(), kernels_.size()).second)
        kernels_.push_back(run->kernel.get());
    }
    executables_.push_back(&executable);
    return positions_[&executable] = std::ssize(executables_) - 1;
  }

  void put(const auto& first, const auto& second, const auto&... rest) {
    put(first);
    put(second, rest...);
  }
  void put(std::integral auto number) { numbers_.push_back(static_cast<int64_t>(number)); }
  void put(const Extent& extent) { encode(extent, numbers_); }
  void put(const Digest& key) { put(key.high, key.low); }
  void put(const Symbol& symbol) { put(symbol.range.low, symbol.range.high, symbol.hint); }
  void put(const Buffer& buffer) {
    put(static_cast<int>(buffer.kind), buffer.position, buffer.bytes);
  }
  void put(const std::pair<Extent, std::string>& check) { put(check.first, check.second); }
  void put(const std::string& text) {
    put(text.size());
    const size_t start = numbers_.size();
    numbers_.resize(start + checked::ceil_div(std::ssize(text), sizeof(int64_t)));
    std::ranges::copy(text, reinterpret_cast<char*>(numbers_.data() + start));
  }
  template <typename T>
  void put(const std::vector<T>& items) {
    put(items.size());
    for (const T& item : items) put(item);
  }
  void put(const runtime::Command& each) {
    put(each.buffers, each.origins, each.action.index());
    for (const auto& region : runtime::regions_of(each)) put(positions_.at(region.get()));
    if (const auto* run = std::get_if<command::Run>(&each.action)) {
      put(positions_.at(run->kernel.get()), run->number, run->faults_by_data, run->joins_previous);
    } else if (const auto* loop = std::get_if<command::Repeat>(&each.action)) {
      put(loop->trips ? Shape{*loop->trips} : Shape());
    }
  }

  std::vector<const runtime::CompiledKernel*> kernels_;
  std::vector<const Executable*> executables_;
  std::map<const void*, int64_t> positions_;
  std::vector<int64_t> numbers_;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : all_(numbers_in(bytes)), numbers_(all_) {}

  /// Nothing if the code of a kernel has left the cache.
  std::optional<Compiled> read(const Graph& graph, int threads) && {
    kernels_.resize(take<size_t>());
    for (auto& kernel : kernels_) {
      kernel = std::make_shared<cpu::CompiledKernel>();
      get(kernel->key, kernel->text, kernel->tasks, kernel->scratch_bytes, kernel->multiply_adds);
    }
    const auto count = static_cast<int>(kernels_.size());
    share_out(count, threads, [&](int number) {
      if (const auto found = cpu::find_code(kernels_[number]->key))
        kernels_[number]->code = found->code;
    });
    if (std::ranges::any_of(kernels_, [](const auto& each) { return !each->code; }))
      return std::nullopt;

    for (auto left = take<size_t>(); left > 0; --left) {
      runtime::Interface interface;
      std::vector<std::pair<Extent, std::string>> checks;
      std::vector<Buffer> buffers;
      std::vector<runtime::Command> commands;
      get(interface.symbols, checks, interface.inputs, interface.output_bytes, buffers, commands);
      interface.checks.insert(checks.begin(), checks.end());
      executables_.push_back(std::make_shared<const Executable>(
          std::move(interface), std::move(buffers), std::move(commands)));
    }
    const auto main = take<std::shared_ptr<const Executable>>();
    std::vector<runtime::PreparedWeight> weights(take<size_t>());
    for (runtime::PreparedWeight& each : weights)
      get(each.transform, each.executable, each.sources, each.bytes);
    const CompileReport report{.steps = static_cast<int>(main->commands().size()),
                               .kernels = count,
                               .prepared_weights = static_cast<int>(weights.size()),
                               .arena_bytes = main->arena_bytes(graph.hints())};
    return Compiled{std::make_shared<runtime::Program>(graph, main, std::move(weights)), report,
                    nullptr};
  }

 private:
  template <typename T>
  T take() {
    T value{};
    get(value);
    return value;
  }

  void get(auto& first, auto& second, auto&... rest) {
    get(first);
    get(second, rest...);
  }
  template <std::integral T>
  void get(T& number) {
    number = static_cast<T>(decode_number(numbers_));
  }
  void get(Extent& extent) { extent = decode_extent(numbers_); }
  void get(Digest& key) { get(key.high, key.low); }
  void get(Symbol& symbol) { get(symbol.range.low, symbol.range.high, symbol.hint); }
  void get(Buffer& buffer) {
    buffer.kind = static_cast<Buffer::Kind>(take<int>());
    get(buffer.position, buffer.bytes);
  }
  void get(std::pair<Extent, std::string>& check) { get(check.first, check.second); }
  void get(std::string& text) {
    const auto size = take<int64_t>();
    const int64_t words = checked::ceil_div(size, sizeof(int64_t));
    expect(words <= std::ssize(numbers_), "a kept text is whole");
    text.assign(reinterpret_cast<const char*>(numbers_.data()), size);
    numbers_ = numbers_.subspan(words);
  }
  template <typename T>
  void get(std::vector<T>& items) {
    items.resize(take<size_t>());
    for (T& item : items) get(item);
  }
  void get(std::shared_ptr<const Executable>& inner) { inner = executables_.at(take<size_t>()); }
  void get(runtime::Command& each) {
    get(each.buffers, each.origins);
    if (const auto kind = take<int>(); kind == 0) {
      auto& run = each.action.emplace<0>(command::Run{kernels_.at(take<size_t>())});
      get(run.number, run.faults_by_data, run.joins_previous);
    } else if (kind == 1) {
      auto& sides = each.action.emplace<1>().sides;
      get(sides[0], sides[1]);
    } else {
      command::Repeat& loop = each.action.emplace<2>();
      get(loop.body);
      for (const Extent& trips : take<Shape>()) loop.trips = trips;
    }
  }

  std::vector<int64_t> all_;
  std::span<const int64_t> numbers_;
  std::vector<std::shared_ptr<cpu::CompiledKernel>> kernels_;
  std::vector<std::shared_ptr<const Executable>> executables_;
};

Digest key_of(const Graph& graph, const cpu::Target& target, const CompileOptions& options) {
  // These stop compiling when a member is added, which the key may then need.
  const auto& [isa, l1_bytes, l2_bytes, vendor, cores] = target;
  const auto& [freeze, extra_weight_memory, disabled_passes, observer, tuning_threads,
               allow_bfloat16, quantize_attention, most_threads, identity, referee] = options;
  return digest(fmt::format("program {} {} {} {} {} {}, {} {} {} {} [{}]\n{}", source_digest,
                            isa.name, l1_bytes, l2_bytes, static_cast<int>(vendor), cores, freeze,
                            extra_weight_memory.value_or(-1), allow_bfloat16, quantize_attention,
                            join(disabled_passes, " ", std::identity()), to_string(graph)));
}

}  // namespace

Compiled recall_or_compile(const Graph& graph, const cpu::Target& target,
                           const CompileOptions& options) {
  // Tuning depends on timings, which have entries of their own.
  if (disk_cache::capacity() == 0 || options.tuning_threads > 0 || options.observer)
    return compile(graph, target, options);
  const auto start = std::chrono::steady_clock::now();
  const Digest key = key_of(graph, target, options);
  if (const std::optional<std::string> kept = disk_cache::find(key)) {
    if (std::optional<Compiled> compiled = Reader(*kept).read(graph, options.most_threads)) {
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      compiled->report.seconds = taken.count();
      return *std::move(compiled);
    }
  }
  Compiled compiled = compile(graph, target, options);
  disk_cache::insert(key, Writer().write(*compiled.program));
  return compiled;
}

}  // namespace vitrify

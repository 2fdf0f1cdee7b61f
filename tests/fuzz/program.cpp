#include "program.h"

#include <algorithm>
#include <cstdlib>

#include "base/hash.h"
#include "base/interruption.h"
#include "cpu/device/memory.h"
#include "deploy/model.h"
#include "file/checksum.h"
#include "file/json.h"
#include "graph/analysis.h"
#include "graph/regions.h"
#include "graph/views.h"
#include "readers.h"

namespace vitrify::fuzz {
namespace {

// A valid file may ask for any amount of memory and time. These keep an attempt short.
constexpr int64_t most_elements = 1 << 17;
constexpr size_t most_bytes = 16 << 20;

/// Indices that are small enough to be valid, or else any bits.
void fill(std::span<std::byte> memory, DType dtype, bool is_tame, Random& random) {
  for (size_t i = 0; i < memory.size(); ++i) {
    const bool is_index = is_tame && dtype == DType::I64;
    memory[i] = static_cast<std::byte>(!is_index ? random() : i % 8 == 0 ? random() % 3 : 0);
  }
}

file::Array make_tensor(const file::Json& type, Random& random) {
  const DType dtype = file::as_dtype(file::member(type, "dtype"));
  Integers shape;
  int64_t elements = 1;
  for (const file::Json& size : file::as_list(file::member(type, "shape"))) {
    shape.push_back(file::as_integer(size, 0, most_elements / elements));
    elements *= std::max<int64_t>(shape.back(), 1);
  }
  std::string bytes(file::count_bytes(dtype, shape), 0);
  fill(std::as_writable_bytes(std::span(bytes)), dtype, /*is_tame=*/true, random);
  return {dtype, shape, file::Bytes::copy(bytes)};
}

/// Views may be vast, as they take no time.
bool is_small(const Graph& graph, const Integers& sizes) {
  const auto elements = [&](Value value) { return product(graph.shape(value)).evaluate(sizes); };
  const auto is_few = [&](Value value) { return elements(value) <= most_elements; };
  for (const Value value : graph.values()) {
    const Node& node = graph[value];
    if (is_view(node)) continue;
    if (!is_few(value) || !std::ranges::all_of(node.operands, is_few)) return false;
    for (const Region& region : regions_of(node)) {
      if (!is_small(*region, sizes)) return false;
    }
  }
  return std::ranges::all_of(output_values(graph), is_few);
}

void plan_for(const cpu::Isa& isa, const file::Archive& archive) {
  struct Planned : std::exception {};
  const auto stop_before_code = [](std::string_view stage, const std::string& /*text*/) {
    if (stage == "prepare") throw Planned();
  };
  try {
    compile(archive.entries[0].graph, cpu::Target{isa},
            {.freeze = archive.entries[0].settings.freeze,
             .extra_weight_memory = archive.entries[0].settings.extra_weight_memory,
             .observer = stop_before_code,
             .allow_bfloat16 = archive.entries[0].settings.allow_bfloat16,
             .quantize_attention = archive.entries[0].settings.quantize_attention});
  } catch (const Planned&) {  // NOLINT(bugprone-empty-catch)
  }
}

/// A loop may never end. While this lives, a call is interrupted within a fifth of a second.
struct Impatience {
  Impatience() {
    static int times_asked = 0;
    times_asked = 0;
    set_interruption_check([] { return ++times_asked > 1; });
  }
  ~Impatience() { set_interruption_check(nullptr); }
};

/// A loaded program, whose every buffer lies against a guard, and holds `fill` until it is written.
class GuardedModel {
 public:
  GuardedModel(file::Archive archive, GuardPage guard, int fill) : guard_(guard), fill_(fill) {
    for (auto& [name, array] : archive.tensors)
      array.bytes = guarded_copy(array.bytes.text(), guard);
    const cpu::GuardPageAllocator allocator(std::bind_front(&GuardedModel::lend, this));
    model_.emplace(std::move(archive), /*threads=*/1);
  }

  /// The bytes of the outputs.
  std::string run(const Integers& sizes, uint64_t seed) {
    Random random(seed);
    const bool is_tame = random() % 4 != 0;
    std::vector<std::shared_ptr<std::byte>> memory;
    const auto allocate = [&](const std::vector<deploy::Port>& ports) {
      std::vector<file::View> views;
      for (const deploy::Port& port : ports) {
        file::View& view =
            views.emplace_back(file::View{port.type.dtype, file::evaluate(port.type.shape, sizes)});
        view.data = memory.emplace_back(lend(file::count_bytes(view.dtype, view.shape))).get();
      }
      return views;
    };
    const std::vector<file::View> inputs = allocate(model_->signature().inputs());
    const std::vector<file::View> outputs = allocate(model_->signature().outputs());
    for (const file::View& input : inputs) fill(bytes_of(input), input.dtype, is_tame, random);

    const cpu::GuardPageAllocator allocator(std::bind_front(&GuardedModel::lend, this));
    const Impatience impatience;
    model_->seed(seed);
    model_->run(inputs, outputs, {.threads = 1});
    std::string results;
    for (const file::View& output : outputs) {
      results.append(static_cast<const char*>(output.data), bytes_of(output).size());
    }
    return results;
  }

  void reset_state() { model_->reset_state(); }

 private:
  static std::span<std::byte> bytes_of(const file::View& view) {
    return {static_cast<std::byte*>(view.data),
            static_cast<size_t>(file::count_bytes(view.dtype, view.shape))};
  }

  std::shared_ptr<std::byte> lend(size_t bytes) const {
    if (bytes > most_bytes) throw std::bad_alloc();
    return guarded_memory(bytes, guard_, fill_);
  }

  GuardPage guard_;
  int fill_;
  std::optional<deploy::Model> model_;
};

/// Gives `otherwise` if `work` ends in an error that a file or a call may fairly cause.
template <typename Work>
Outcome unless_fair_error(Outcome otherwise, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::Internal) throw;
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
  }
  return otherwise;
}

Outcome compile_and_run(file::Archive archive, Random& random) {
  // Tuning would run the kernels at the file's typical sizes, however large.
  archive.entries[0].settings.max_autotune = false;
  GuardedModel after(archive, GuardPage::After, 0xff);
  GuardedModel before(archive, GuardPage::Before, 0);
  Outcome outcome = Outcome::Compiled;
  Integers sizes = archive.entries[0].graph.hints();
  for (int call = 0; call < (sizes.empty() ? 1 : 4); ++call) {
    const uint64_t seed = random();
    const Outcome reached = unless_fair_error(Outcome::Compiled, [&] {
      if (!is_small(archive.entries[0].graph, sizes)) return Outcome::Compiled;
      promise(after.run(sizes, seed) == before.run(sizes, seed),
              "an answer shows nothing of what memory held before");
      return Outcome::Ran;
    });
    outcome = std::max(outcome, reached);
    // A call that fails, or runs out of time, may have updated the state of one model alone.
    if (reached != Outcome::Ran) {
      after.reset_state();
      before.reset_state();
    }
    for (size_t id = 0; const Symbol& symbol : archive.entries[0].graph.symbols()) {
      const auto step = static_cast<int64_t>(random() % (call == 0 ? 2 : 70));
      sizes[id++] = std::min(symbol.range.low + step, symbol.range.high);
    }
  }
  return outcome;
}

}  // namespace

std::string program_text(const file::Archive& archive) {
  file::Json program = file::parse_json(file::flatten(archive).metadata.at("program"));
  program["stored"] = file::Json::array();
  for (const auto& [name, array] : archive.tensors) program["stored"].push_back(name);
  return file::print_json(program);
}

std::string program_file(std::string_view text) {
  const file::Json program = file::parse_json(text);
  const auto& stored = file::as_list(file::member(program, "stored"));
  const auto& entries = file::as_list(file::member(program, "entries"));
  file::require_of_file(!entries.empty(), "there is no entry");
  const auto& names = file::as_list(file::member(entries[0], "inputs"));
  const auto& types = file::as_list(file::member(file::member(entries[0], "graph"), "inputs"));
  file::Safetensors contents{{{"program", std::string(text)}}, {}};
  Random random;  // NOLINT(cert-msc*): the same data each time
  for (size_t i = 0; i < std::min(names.size(), types.size()); ++i) {
    if (std::ranges::count(stored, names[i]) == 0) continue;
    file::require_of_file(file::as_text(names[i]) != "__metadata__", "the name is taken");
    contents.arrays[file::as_text(names[i])] = make_tensor(types[i], random);
  }
  return joined(file::write_checksummed(std::move(contents)));
}

Outcome exercise(std::string_view text, uint64_t choice) {
  const auto archive =
      unless_refused([&] { return file::read_archive(file::Bytes::copy(program_file(text))); });
  if (!archive) return Outcome::Refused;
  Random random(choice);
  const cpu::Isa& isa = cpu::known_isas()[choice / 2 % cpu::known_isas().size()];
  return unless_fair_error(Outcome::Read, [&] {
    if (choice % 2 == 0) {
      plan_for(isa, *archive);
      return Outcome::Read;
    }
    setenv("VITRIFY_ISA", cpu::host_supports(isa) ? std::string(isa.name).c_str() : "", 1);
    return compile_and_run(*archive, random);
  });
}

Outcome attempt_program(std::string_view text) {
  return exercise(text, hash_bytes(text.data(), text.size()));
}

}  // namespace vitrify::fuzz

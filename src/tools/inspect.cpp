#include <functional>
#include <map>

#include "arguments.h"
#include "base/text.h"
#include "commands.h"
#include "deploy/model.h"
#include "graph/print.h"
#include "text.h"

namespace vitrify::run {
namespace {

void print_section(std::string_view title, const std::vector<std::string>& lines) {
  if (lines.empty()) return;
  fmt::print("{}\n", title);
  for (const std::string& line : lines) fmt::print("  {}\n", line);
}

std::vector<std::string> describe_ports(Ports ports) {
  std::vector<std::string> lines;
  for (const deploy::Port& port : ports) {
    lines.push_back(fmt::format("{}: {}{}", port.name, describe_type(port),
                                port.is_written ? ", which each call overwrites" : ""));
  }
  return lines;
}

std::vector<std::string> describe_sizes(const file::Archive& archive) {
  std::vector<std::string> lines;
  for (const Symbol& symbol : archive.graph.symbols()) {
    const auto [least, most] = symbol.range;
    lines.push_back(fmt::format("{}: {} {}, tuned for {}", archive.symbols.at(lines.size()), least,
                                most == INT64_MAX ? "or more" : fmt::format("to {}", most),
                                symbol.hint));
  }
  return lines;
}

std::string describe_tensor(const std::string& name, const file::Array& array) {
  return fmt::format("{}: {}", name, file::describe(array.dtype, array.shape));
}

std::vector<std::string> describe_state(const file::Archive& archive) {
  std::vector<std::string> lines;
  for (const Output& output : archive.graph.outputs()) {
    if (!output.overwrites) continue;
    const auto stored = archive.tensors.find(archive.inputs.at(*output.overwrites));
    if (stored == archive.tensors.end()) continue;
    lines.push_back(describe_tensor(stored->first, stored->second));
  }
  return lines;
}

std::vector<std::string> describe_tensors(const file::Archive& archive, bool lists_each) {
  struct Total {
    int64_t count;
    int64_t bytes;
  };
  std::map<DType, Total> totals;
  std::vector<std::string> lines;
  for (const auto& [name, array] : archive.tensors) {
    totals[array.dtype].count += 1;
    totals[array.dtype].bytes += static_cast<int64_t>(array.bytes.size());
    if (lists_each) lines.push_back(describe_tensor(name, array));
  }
  for (const auto& [dtype, total] : totals) {
    lines.push_back(fmt::format("{} of {}, in {}", describe_count(total.count, "tensor"),
                                name(dtype), describe_bytes(total.bytes)));
  }
  return lines;
}

/// Those that are not the default, as `vitrify.export` takes them.
std::vector<std::string> describe_options(const file::Settings& settings) {
  std::vector<std::string> lines;
  if (!settings.freeze) lines.emplace_back("freeze: False");
  if (settings.max_autotune) lines.emplace_back("max_autotune: True");
  if (settings.allow_bfloat16) lines.emplace_back("enabled_precisions: bfloat16");
  if (settings.quantize_attention) lines.emplace_back("quantize_attention: True");
  if (settings.extra_weight_memory) {
    lines.push_back(fmt::format("extra_weight_memory: {}", *settings.extra_weight_memory));
  }
  if (!settings.disabled_passes.empty()) {
    lines.push_back("disabled_passes: " + join(settings.disabled_passes, ", ", std::identity()));
  }
  return lines;
}

}  // namespace

void execute(const InspectCommand& command) {
  const file::Archive archive = deploy::open(command.program);
  const deploy::Signature signature(archive);
  fmt::print("{}: a valid program of {}\n", command.program,
             describe_count(archive.graph.size(), "node"));
  print_section("inputs", describe_ports(signature.inputs()));
  print_section("outputs", describe_ports(signature.outputs()));
  print_section("sizes", describe_sizes(archive));
  print_section("state", describe_state(archive));
  print_section("stored", describe_tensors(archive, command.lists_tensors));
  print_section("options", describe_options(archive.settings));
  if (command.prints_graph) fmt::print("graph\n{}", indent(to_string(archive.graph)));
}

}  // namespace vitrify::run

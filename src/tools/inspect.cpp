#include <algorithm>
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

std::vector<std::string> describe_sizes(const file::Entry& entry) {
  std::vector<std::string> lines;
  for (const Symbol& symbol : entry.graph.symbols()) {
    const auto [least, most] = symbol.range;
    const bool is_measured = std::ranges::count(entry.measured, std::ssize(lines)) > 0;
    lines.push_back(
        fmt::format("{}: {} {}, {}", entry.symbols.at(lines.size()), least,
                    most == INT64_MAX ? "or more" : fmt::format("to {}", most),
                    is_measured ? "as the data decide" : fmt::format("tuned for {}", symbol.hint)));
  }
  return lines;
}

std::string describe_tensor(const std::string& name, const file::Array& array) {
  return fmt::format("{}: {}", name, file::describe(array.dtype, array.shape));
}

std::vector<std::string> describe_state(const file::Archive& archive) {
  std::vector<std::string> lines;
  for (const std::string& name : file::state_names(archive))
    lines.push_back(describe_tensor(name, archive.tensors.at(name)));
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

std::vector<std::string> describe_files(const file::Archive& archive) {
  std::vector<std::string> lines;
  for (const auto& [name, bytes] : archive.files) {
    lines.push_back(
        fmt::format("{}: {}", name, describe_bytes(static_cast<int64_t>(bytes.size()))));
  }
  return lines;
}

}  // namespace

void execute(const InspectCommand& command) {
  const file::Archive archive = deploy::open(command.program);
  const apps::Application application(archive.files);
  std::vector<deploy::Signature> signatures;
  int64_t nodes = 0;
  for (const file::Entry& entry : archive.entries) {
    signatures.emplace_back(archive, signatures.size());
    nodes += entry.graph.size();
  }
  fmt::print("{}: a valid program of {}{}\n", command.program, describe_count(nodes, "node"),
             application.generates() ? ", which generates text" : "");
  print_section("texts", application.text_names());
  for (size_t i = 0; i < signatures.size(); ++i) {
    const file::Entry& entry = archive.entries[i];
    const auto title = [&](std::string_view part) {
      return signatures.size() > 1 ? fmt::format("{} of {}", part, entry.name) : std::string(part);
    };
    print_section(title("inputs"), describe_ports(signatures[i].inputs()));
    print_section(title("outputs"), describe_ports(signatures[i].outputs()));
    print_section(title("sizes"), describe_sizes(entry));
    print_section(title("options"), describe_options(entry.settings));
  }
  print_section("state", describe_state(archive));
  print_section("stored", describe_tensors(archive, command.lists_tensors));
  print_section("files", describe_files(archive));
  for (const file::Entry& entry : archive.entries) {
    if (command.prints_graph)
      fmt::print("graph of {}\n{}", entry.name, indent(to_string(entry.graph)));
  }
}

}  // namespace vitrify::run

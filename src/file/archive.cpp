#include "file/archive.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "file/checksum.h"
#include "file/graph_reader.h"
#include "file/graph_writer.h"
#include "file/limits.h"
#include "graph/print.h"

namespace vitrify::file {
namespace {

using Names = std::vector<std::string>;
using FixedSizes = std::map<std::string, int64_t>;

Json write_symbols(const Entry& entry) {
  const std::vector<Symbol>& symbols = entry.graph.symbols();
  require(symbols.size() == entry.symbols.size(), "each symbol needs its name");
  Json list = Json::array();
  for (size_t id = 0; const auto& [range, hint] : symbols) {
    list.push_back({{"name", entry.symbols[id++]},
                    {"min", std::max<int64_t>(range.low, 0)},
                    {"opt", hint},
                    {"max", range.high > limits::size ? Json() : Json(range.high)}});
  }
  return list;
}

SymbolTable read_symbols(const Json& json, Entry& entry, const FixedSizes& fixed) {
  SymbolTable table(fixed.begin(), fixed.end());
  for (const Json& symbol : as_list(json, limits::symbols)) {
    if (fixed.contains(as_text(member(symbol, "name")))) continue;
    const auto size = [&](const char* key) {
      return as_integer(member(symbol, key), 0, limits::size);
    };
    const Range range{size("min"), member(symbol, "max").is_null() ? INT64_MAX : size("max")};
    const std::string& name = entry.symbols.emplace_back(as_text(member(symbol, "name")));
    const Extent extent = entry.graph.add_symbol({range, size("opt")});
    require_of_file(table.emplace(name, extent).second, "two symbols are named {}",
                    in_quotes(name));
  }
  return table;
}

Json write_settings(const Settings& settings) {
  const std::optional<int64_t> memory = settings.extra_weight_memory;
  Json json{{"freeze", settings.freeze},
            {"extra_weight_memory", memory ? Json(*memory) : Json()},
            {"disabled_passes", settings.disabled_passes},
            {"max_autotune", settings.max_autotune},
            {"allow_bfloat16", settings.allow_bfloat16}};
  if (settings.quantize_attention) json["quantize_attention"] = true;
  return json;
}

Names read_names(const Json& json) {
  Names names;
  for (const Json& name : as_list(json, limits::values)) names.push_back(as_text(name));
  return names;
}

Settings read_settings(const Json& json) {
  const Json& memory = member(json, "extra_weight_memory");
  return {as_bool(member(json, "freeze")),
          memory.is_null() ? std::nullopt : std::optional(as_integer(memory, 0)),
          read_names(member(json, "disabled_passes")),
          as_bool(member(json, "max_autotune")),
          as_bool(member(json, "allow_bfloat16")),
          json.contains("quantize_attention") && as_bool(member(json, "quantize_attention"))};
}

Json write_encoder(const Encoder& encoder) {
  Json uses = Json::array();
  for (const auto& [sources, result] : encoder.uses) {
    uses.push_back({{"sources", sources}, {"result", result}});
  }
  return {{"graph", write_graph(encoder.graph, {})}, {"uses", std::move(uses)}};
}

Encoder read_encoder(const Json& json, GraphReader& reader) {
  Encoder encoder{reader.read(member(json, "graph"), {}, {}, {}), {}};
  const std::vector<Output>& outputs = encoder.graph.outputs();
  require_of_file(outputs.size() == 1 && !outputs[0].overwrites, "it must give one new tensor");
  for (const Json& use : as_list(member(json, "uses"))) {
    encoder.uses.push_back({read_names(member(use, "sources")), as_text(member(use, "result"))});
    require_of_file(encoder.uses.back().sources.size() == encoder.graph.inputs().size(),
                    "each of its inputs needs a name");
  }
  return encoder;
}

Json write_entry(const Entry& entry) {
  // First, as it checks that each symbol has a name.
  Json symbols = write_symbols(entry);
  Names measured;
  for (const int id : entry.measured) measured.push_back(entry.symbols.at(id));
  return {{"name", entry.name},
          {"symbols", std::move(symbols)},
          {"checks", write_checks(entry.graph, entry.symbols)},
          {"graph", write_graph(entry.graph, entry.symbols)},
          {"inputs", entry.inputs},
          {"outputs", entry.outputs},
          {"measured", measured},
          {"random", entry.random ? Json(*entry.random) : Json()},
          {"settings", write_settings(entry.settings)},
          {"structure", entry.structure}};
}

Entry read_entry(const Json& json, const std::set<std::string>& weights, GraphReader& reader,
                 const FixedSizes& fixed = {}) {
  Entry entry{.inputs = read_names(member(json, "inputs")),
              .outputs = read_names(member(json, "outputs")),
              .settings = read_settings(member(json, "settings")),
              .structure = as_text(member(json, "structure")),
              .name = as_text(member(json, "name"))};
  if (const Json& random = member(json, "random"); !random.is_null())
    entry.random = as_text(random);
  const SymbolTable symbols = read_symbols(member(json, "symbols"), entry, fixed);
  for (const std::string& name : read_names(member(json, "measured"))) {
    const auto id =
        static_cast<int>(std::ranges::find(entry.symbols, name) - entry.symbols.begin());
    require_of_file(id < std::ssize(entry.symbols) && std::ranges::count(entry.measured, id) == 0,
                    "it cannot measure {}", in_quotes(name));
    entry.measured.push_back(id);
  }
  for (const Json& check : as_list(member(json, "checks"), limits::values)) {
    const Extent slack = read_extent(member(check, "not_negative"), symbols, entry.graph);
    entry.graph.require_less_equal(0, slack, as_text(member(check, "for")));
  }
  entry.graph =
      reader.read(member(json, "graph"), std::move(entry.graph), symbols, [&](size_t position) {
        require_of_file(position < entry.inputs.size(), "each input needs its name");
        return weights.contains(entry.inputs[position]);
      });
  return entry;
}

/// The stored tensors that no entry overwrites.
std::set<std::string> find_weights(const Json::array_t& entries, const Archive& archive) {
  std::set<std::string> weights;
  for (const auto& [name, array] : archive.tensors) weights.insert(name);
  for (const Json& entry : entries) {
    const Json::array_t& inputs = as_list(member(entry, "inputs"));
    for (const Json& output : as_list(member(member(entry, "graph"), "outputs"))) {
      const Json& position = member(output, "overwrites");
      if (position.is_null() || as_integer(position, 0) >= std::ssize(inputs)) continue;
      weights.erase(as_text(inputs[as_integer(position)]));
    }
  }
  return weights;
}

/// A program of format 1 is its one entry, and has its structure beside it.
Json from_format_one(Json program, const std::string& structure) {
  Json upgraded{{"aliases", member(program, "aliases")},
                {"encoders", member(program, "encoders")},
                {"files", Json::object()}};
  program.update({{"name", Entry().name},
                  {"measured", Json::array()},
                  {"random", nullptr},
                  {"structure", structure}});
  upgraded["entries"].push_back(std::move(program));
  return upgraded;
}

void require_distinct(const Names& names, std::string_view kind) {
  std::set<std::string_view> seen;
  for (const std::string& name : names) {
    if (!seen.insert(name).second)
      fail(ErrorKind::BadFile, "two {} are named {}", kind, in_quotes(name));
  }
}

void check_entry(const Entry& entry, const Archive& archive) {
  const Graph& graph = entry.graph;
  require_of_file(entry.inputs.size() == graph.inputs().size(), "each input needs its name");
  std::vector<Type> results;
  for (const Output& output : graph.outputs()) {
    if (!output.overwrites) results.push_back(graph[output.value].type);
  }
  require_of_file(results.size() == entry.outputs.size() + entry.measured.size(),
                  "each output needs its name");
  for (const Type& size : std::span(results).last(entry.measured.size())) {
    require_of_file(size == Type{DType::I64, {}}, "a measured size must be an int64 of rank 0");
  }
  require_distinct(entry.inputs, "inputs");
  require_distinct(entry.outputs, "outputs");
  if (!entry.random) return;
  const auto position =
      static_cast<int>(std::ranges::find(entry.inputs, *entry.random) - entry.inputs.begin());
  require_of_file(position < std::ssize(entry.inputs) && !archive.tensors.contains(*entry.random) &&
                      graph.dtype(graph.inputs()[position].value) == DType::I32 &&
                      graph.rank(graph.inputs()[position].value) == 1 &&
                      std::ranges::count(graph.outputs(), position, &Output::overwrites) == 0,
                  "the input {} cannot take random words", in_quotes(*entry.random));
}

/// Every name must stand for one type, wherever it is used.
void check_names(const Archive& archive) {
  std::map<std::string, Type> types;
  for (const auto& [name, array] : archive.tensors) types[name] = type_of(array.dtype, array.shape);
  const auto use = [&](const std::string& name, const Type& type) {
    const Type& known = types.emplace(name, type).first->second;
    if (known == type) return;
    fail(ErrorKind::BadFile, "the tensor {} is {}, but is used as {}", in_quotes(name),
         to_string(known), to_string(type));
  };
  Names entries;
  for (const Entry& entry : archive.entries) {
    check_entry(entry, archive);
    entries.push_back(entry.name);
    for (size_t position = 0; const std::string& name : entry.inputs) {
      const Type& type = entry.graph[entry.graph.inputs()[position++].value].type;
      if (archive.tensors.contains(name)) use(name, type);
    }
  }
  require_distinct(entries, "entries");
  for (const auto& [encoder, uses] : archive.encoders) {
    for (const auto& [sources, result] : uses) {
      require_of_file(archive.tensors.contains(result), "the tensor {} is missing",
                      in_quotes(result));
      use(result, encoder[encoder.outputs()[0].value].type);
      for (size_t i = 0; const std::string& source : sources) {
        use(source, encoder[encoder.inputs()[i++].value].type);
      }
    }
  }
  for (const auto& [alias, name] : archive.aliases) {
    require_of_file(types.contains(name) && !types.contains(alias),
                    "{} cannot be another name for {}", in_quotes(alias), in_quotes(name));
  }
}

}  // namespace

size_t find_entry(std::span<const Entry> entries, std::string_view name) {
  const auto found = std::ranges::find(entries, name, &Entry::name);
  require(found != entries.end(), "the program has no entry '{}': it has {}", name,
          join(entries, ", ", [](const Entry& entry) { return entry.name; }));
  return found - entries.begin();
}

std::set<std::string> state_names(const Archive& archive) {
  std::set<std::string> names;
  for (const Entry& entry : archive.entries) {
    for (const Output& output : entry.graph.outputs()) {
      if (!output.overwrites) continue;
      const std::string& name = entry.inputs.at(*output.overwrites);
      if (archive.tensors.contains(name)) names.insert(name);
    }
  }
  return names;
}

Entry with_fixed_sizes(const Entry& entry, const FixedSizes& sizes) {
  for (const auto& [name, size] : sizes) {
    const auto id = std::ranges::find(entry.symbols, name) - entry.symbols.begin();
    require(id < std::ssize(entry.symbols) && std::ranges::count(entry.measured, id) == 0,
            "the inputs have no size '{}'", name);
    const Range range = entry.graph.symbols()[id].range;
    require(size >= range.low && size <= range.high, "the size '{}' cannot be {}", name, size);
  }
  std::set<std::string> weights;
  for (size_t position = 0; const std::string& name : entry.inputs) {
    if (entry.graph.inputs()[position++].is_weight) weights.insert(name);
  }
  GraphReader reader;
  return read_entry(write_entry(entry), weights, reader, sizes);
}

Safetensors flatten(const Archive& archive) {
  Safetensors contents{{{version_key, std::to_string(format_version)}}, archive.tensors};
  Json program{{"entries", Json::array()},
               {"aliases", archive.aliases},
               {"encoders", Json::array()},
               {"files", Json::object()}};
  for (const Entry& entry : archive.entries) program["entries"].push_back(write_entry(entry));
  for (const Encoder& encoder : archive.encoders)
    program["encoders"].push_back(write_encoder(encoder));
  for (const auto& [name, bytes] : archive.files) {
    std::string tensor = "file:" + name;
    while (contents.arrays.contains(tensor)) tensor += '_';
    contents.arrays[tensor] = {DType::U8, {static_cast<int64_t>(bytes.size())}, bytes};
    program["files"][name] = tensor;
  }
  contents.metadata["program"] = print_json(program);
  return contents;
}

Archive unflatten(Safetensors contents, const FilesHook& on_files) {
  const auto read = [&] {
    Json program = parse_json(contents.metadata["program"]);
    if (contents.metadata[version_key] == "1") {
      program = from_format_one(std::move(program), contents.metadata["structure"]);
    }
    Archive archive{.tensors = std::move(contents.arrays)};
    for (const auto& [name, tensor] : as_object(member(program, "files"))) {
      const auto held = archive.tensors.extract(as_text(tensor));
      require_of_file(!held.empty(), "the tensor {} is missing", in_quotes(as_text(tensor)));
      archive.files[name] = held.mapped().bytes;
    }
    if (on_files) on_files(archive.files);
    GraphReader reader;
    const Json::array_t& entries = as_list(member(program, "entries"), limits::entries);
    require_of_file(!entries.empty(), "it has no entry");
    const std::set<std::string> weights = find_weights(entries, archive);
    for (const Json& entry : entries) archive.entries.push_back(read_entry(entry, weights, reader));
    for (const Json& encoder : as_list(member(program, "encoders"))) {
      const auto place = [&] { return fmt::format("encoder {}", archive.encoders.size()); };
      archive.encoders.push_back(within(place, [&] { return read_encoder(encoder, reader); }));
    }
    for (const auto& [alias, name] : as_object(member(program, "aliases"))) {
      archive.aliases[alias] = as_text(name);
    }
    check_names(archive);
    return archive;
  };
  return within([] { return "its program is not valid"; }, read);
}

Archive read_archive(const Bytes& bytes, const FilesHook& on_files) {
  return unflatten(read_checked(bytes), on_files);
}

std::vector<Bytes> write_archive(const Archive& archive) {
  return write_checksummed(flatten(archive));
}

}  // namespace vitrify::file

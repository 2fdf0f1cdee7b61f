#include "file/archive.h"

#include <algorithm>
#include <set>

#include "file/checksum.h"
#include "file/graph_reader.h"
#include "file/graph_writer.h"
#include "file/limits.h"
#include "graph/print.h"

namespace vitrify::file {
namespace {

using Names = std::vector<std::string>;

Json write_symbols(const Archive& archive) {
  const std::vector<Symbol>& symbols = archive.graph.symbols();
  require(symbols.size() == archive.symbols.size(), "each symbol needs its name");
  Json list = Json::array();
  for (size_t id = 0; const auto& [range, hint] : symbols) {
    list.push_back({{"name", archive.symbols[id++]},
                    {"min", std::max<int64_t>(range.low, 0)},
                    {"opt", hint},
                    {"max", range.high > limits::size ? Json() : Json(range.high)}});
  }
  return list;
}

SymbolTable read_symbols(const Json& json, Archive& archive) {
  SymbolTable table;
  for (const Json& symbol : as_list(json, limits::symbols)) {
    const auto size = [&](const char* key) {
      return as_integer(member(symbol, key), 0, limits::size);
    };
    const Range range{size("min"), member(symbol, "max").is_null() ? INT64_MAX : size("max")};
    const std::string& name = archive.symbols.emplace_back(as_text(member(symbol, "name")));
    const Extent extent = archive.graph.add_symbol({range, size("opt")});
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

Graph read_main_graph(const Json& program, const Archive& archive, const SymbolTable& symbols,
                      GraphReader& reader) {
  Graph graph = archive.graph;
  for (const Json& check : as_list(member(program, "checks"), limits::values)) {
    const Extent slack = read_extent(member(check, "not_negative"), symbols, graph);
    graph.require_less_equal(0, slack, as_text(member(check, "for")));
  }
  const Json& json = member(program, "graph");
  std::set<size_t> overwritten;
  for (const Json& output : as_list(member(json, "outputs"))) {
    const Json& position = member(output, "overwrites");
    if (!position.is_null()) overwritten.insert(as_integer(position, 0));
  }
  return reader.read(json, std::move(graph), symbols, [&](size_t position) {
    require_of_file(position < archive.inputs.size(), "each input needs its name");
    return archive.tensors.contains(archive.inputs[position]) && !overwritten.contains(position);
  });
}

void require_distinct(const Names& names, std::string_view kind) {
  std::set<std::string_view> seen;
  for (const std::string& name : names) {
    if (!seen.insert(name).second)
      fail(ErrorKind::BadFile, "two {} are named {}", kind, in_quotes(name));
  }
}

/// Every name must stand for one type, wherever it is used.
void check_names(const Archive& archive) {
  const Graph& graph = archive.graph;
  require_of_file(archive.inputs.size() == graph.inputs().size(), "each input needs its name");
  require_of_file(std::ranges::count(graph.outputs(), std::optional<int>(), &Output::overwrites) ==
                      std::ssize(archive.outputs),
                  "each output needs its name");
  require_distinct(archive.inputs, "inputs");
  require_distinct(archive.outputs, "outputs");

  std::map<std::string, Type> types;
  for (const auto& [name, array] : archive.tensors) types[name] = type_of(array.dtype, array.shape);
  const auto use = [&](const std::string& name, const Type& type) {
    const Type& known = types.emplace(name, type).first->second;
    if (known == type) return;
    fail(ErrorKind::BadFile, "the tensor {} is {}, but is used as {}", in_quotes(name),
         to_string(known), to_string(type));
  };
  for (size_t position = 0; const std::string& name : archive.inputs) {
    const Type& type = graph[graph.inputs()[position++].value].type;
    if (archive.tensors.contains(name)) use(name, type);
  }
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

Safetensors flatten(const Archive& archive) {
  Json encoders = Json::array();
  for (const Encoder& encoder : archive.encoders) encoders.push_back(write_encoder(encoder));
  // First, as it checks that each symbol has a name.
  Json symbols = write_symbols(archive);
  const Json program{{"symbols", std::move(symbols)},
                     {"checks", write_checks(archive.graph, archive.symbols)},
                     {"graph", write_graph(archive.graph, archive.symbols)},
                     {"inputs", archive.inputs},
                     {"outputs", archive.outputs},
                     {"aliases", archive.aliases},
                     {"encoders", std::move(encoders)},
                     {"settings", write_settings(archive.settings)}};
  return {{{"program", print_json(program)}, {"structure", archive.structure}}, archive.tensors};
}

Archive unflatten(Safetensors contents) {
  const auto read = [&] {
    const Json program = parse_json(contents.metadata["program"]);
    Archive archive{.inputs = read_names(member(program, "inputs")),
                    .outputs = read_names(member(program, "outputs")),
                    .tensors = std::move(contents.arrays),
                    .settings = read_settings(member(program, "settings")),
                    .structure = std::move(contents.metadata["structure"])};
    GraphReader reader;
    const SymbolTable symbols = read_symbols(member(program, "symbols"), archive);
    archive.graph = read_main_graph(program, archive, symbols, reader);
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

Archive read_archive(const Bytes& bytes) { return unflatten(read_checked(bytes)); }

std::vector<Bytes> write_archive(const Archive& archive) {
  return write_checksummed(flatten(archive));
}

}  // namespace vitrify::file

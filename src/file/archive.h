#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "file/safetensors.h"
#include "graph/graph.h"

/// A saved program, which docs/file-format.md specifies.
namespace vitrify::file {

/// The options that shape the code, and are applied on loading.
struct Settings {
  bool freeze = true;
  std::optional<int64_t> extra_weight_memory;
  std::vector<std::string> disabled_passes;
  bool max_autotune = false;
  bool allow_bfloat16 = false;
  bool quantize_attention = false;
};

/// Makes a stored tensor, such as a quantized layer's codes, from a model's own weights. Once
/// saved, it runs only to refit.
struct Encoder {
  struct Use {
    std::vector<std::string> sources;  ///< A name for each input, which need not be stored.
    std::string result;
  };

  Graph graph;
  std::vector<Use> uses;  ///< Layers of one shape share an encoder.
};

/// One way to call a program.
struct Entry {
  /// Its inputs and outputs are row-major.
  Graph graph;
  std::vector<std::string> symbols;
  /// A name for each of the graph's inputs. That of a stored tensor makes it a weight or, if any
  /// entry overwrites it, state. Each call gives the others, but for `random`.
  std::vector<std::string> inputs;
  /// A name for each output that overwrites no input, and measures no symbol.
  std::vector<std::string> outputs;
  /// The symbols that depend on data. Their values are the last outputs that overwrite nothing.
  std::vector<int> measured;
  /// The name of the input, an int32 vector, that each call fills with random words.
  std::optional<std::string> random;
  Settings settings;
  /// JSON that says how Python nests the inputs and outputs. The core only keeps it.
  std::string structure;
  std::string name = "forward";
};

struct Archive {
  std::vector<Entry> entries;  ///< One at least.
  std::map<std::string, Array> tensors;
  /// Further names of weights that the model shares between its modules, each with its first name.
  std::map<std::string, std::string> aliases;
  std::vector<Encoder> encoders;
  /// Whatever else an application needs, such as its tokenizer.
  std::map<std::string, Bytes> files;
};

/// Its position. Throws if there is none of this name.
size_t find_entry(std::span<const Entry> entries, std::string_view name);

/// The stored tensors that some entry overwrites.
std::set<std::string> state_names(const Archive& archive);

/// The same entry for one value of some of its symbols, which it then no longer has.
Entry with_fixed_sizes(const Entry& entry, const std::map<std::string, int64_t>& sizes);

/// Gets an archive's files before its graphs are read, to start on them meanwhile.
using FilesHook = std::function<void(const std::map<std::string, Bytes>&)>;

/// The contents of a file, but for its checksums. Unflattening verifies them, and throws `BadFile`.
Safetensors flatten(const Archive& archive);
Archive unflatten(Safetensors contents, const FilesHook& on_files = {});

/// Checks every byte, and verifies the graphs. Throws `BadFile`.
Archive read_archive(const Bytes& bytes, const FilesHook& on_files = {});

/// The pieces of the file.
std::vector<Bytes> write_archive(const Archive& archive);

}  // namespace vitrify::file

#include "file/checksum.h"

#include <array>
#include <charconv>

#include "base/hash.h"
#include "file/json.h"

namespace vitrify::file {
namespace {

constexpr const char* mark_key = "format";
constexpr const char* mark = "vitrify";
constexpr const char* header_key = "header_checksum";
constexpr const char* tensors_key = "tensor_checksums";

std::string checksum(std::string_view bytes) { return digest(bytes).to_string(); }
std::string blank_checksum() { return Digest().to_string(); }

/// Writes `digits` over the header's own checksum. Within a string, the quotes would be escaped.
std::string with_checksum(const Bytes& header, std::string_view digits) {
  const std::string lead = fmt::format(R"("{}":")", header_key);
  std::string text(header.text());
  const size_t position = text.find(lead);
  require_of_file(position != std::string::npos, "it is damaged: its header has no checksum");
  return text.replace(position + lead.size(), digits.size(), digits);
}

void check_header(const Bytes& header, const Metadata& metadata) {
  const auto value_of = [&](const char* key) {
    const auto found = metadata.find(key);
    return found == metadata.end() ? std::string_view() : found->second;
  };
  require_of_file(value_of(mark_key) == mark,
                  "it is a safetensors file, but holds no program; vitrify.export makes one");
  const std::string_view digits = value_of(version_key);
  uint64_t version = 0;
  std::from_chars(digits.begin(), digits.end(), version);
  require_of_file(version <= format_version,
                  "it is in format {}, and this Vitrify reads up to format {}: upgrade Vitrify",
                  version, format_version);
  require_of_file(value_of(header_key) == checksum(with_checksum(header, blank_checksum())),
                  "it is damaged: its header does not match its checksum");
  require_of_file(version > 0, "it states no format");
}

void refuse_other_formats(std::string_view bytes) {
  // Every safetensors file opens its header here.
  constexpr size_t header_start = 8;
  if (bytes.size() > header_start && bytes[header_start] == '{') return;
  struct Kind {
    size_t offset;
    std::string_view magic;
    std::string_view description;
  };
  constexpr std::array<Kind, 9> kinds{
      {{0, "PK\3\4", "a zip archive, such as PyTorch's .pt or .pt2"},
       {0, "GGUF", "a GGUF file, for llama.cpp"},
       {4, "TFL3", "a TensorFlow Lite model"},
       {4, "ET12", "an ExecuTorch program"},
       {0, "\x89HDF", "an HDF5 file, such as Keras saves"},
       {0, "\x93NUMPY", "one of NumPy's arrays"},
       {0, "\x80\x02", "a pickle, such as an old checkpoint of PyTorch's"},
       {0, "<?xml", "XML, such as an OpenVINO model"},
       {0, "version https://git-lfs", "a Git LFS pointer, whose file `git lfs pull` fetches"}}};
  const auto refuse = [](std::string_view description) {
    fail(ErrorKind::BadFile,
         "it is {}; `vitrify export` makes a program from a PyTorch model or a .pt2", description);
  };
  for (const auto& [offset, magic, description] : kinds) {
    if (bytes.substr(std::min(offset, bytes.size())).starts_with(magic)) refuse(description);
  }
  // A protocol buffer whose field 1 is the version, and whose next is the producer or the graph.
  if (bytes.size() > header_start && bytes[0] == '\x08' &&
      (bytes[2] == '\x12' || bytes[2] == '\x3a')) {
    refuse("an ONNX model");
  }
}

}  // namespace

std::vector<Bytes> write_checksummed(Safetensors contents) {
  Json checksums = Json::object();
  for (const auto& [name, array] : contents.arrays) checksums[name] = checksum(array.bytes.text());
  contents.metadata[mark_key] = mark;
  contents.metadata.emplace(version_key, std::to_string(format_version));
  contents.metadata[tensors_key] = print_json(checksums);
  contents.metadata[header_key] = blank_checksum();
  std::vector<Bytes> pieces = write_safetensors(contents);
  pieces[0] = Bytes::copy(with_checksum(pieces[0], checksum(pieces[0].text())));
  return pieces;
}

Safetensors read_checked(const Bytes& bytes) {
  refuse_other_formats(bytes.text());
  Safetensors contents = read_safetensors(bytes, check_header);
  const Json checksums = parse_json(contents.metadata[tensors_key]);
  for (const auto& [name, array] : contents.arrays) {
    const auto stated = checksums.find(name);
    if (stated != checksums.end() && *stated == checksum(array.bytes.text())) continue;
    fail(ErrorKind::BadFile, "it is damaged: the tensor {} does not match its checksum",
         in_quotes(name));
  }
  return contents;
}

}  // namespace vitrify::file

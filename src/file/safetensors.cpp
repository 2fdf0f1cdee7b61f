#include "file/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "base/checked.h"
#include "file/json.h"
#include "file/limits.h"

namespace vitrify::file {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr const char* metadata_key = "__metadata__";
constexpr size_t length_bytes = sizeof(uint64_t);
/// The data starts a cache line.
constexpr int64_t header_alignment = 64;

/// In the order of `DType`.
constexpr std::array<std::string_view, 10> dtype_names{"BOOL", "U8",  "I8",   "I16", "I32",
                                                       "I64",  "F16", "BF16", "F32", "F64"};

Bytes find_header(const Bytes& bytes) {
  require_of_file(bytes.size() > 0, "it is empty");
  require_of_file(bytes.size() > length_bytes, "it is truncated, or not a safetensors file");
  require_of_file(bytes.text()[length_bytes] == '{', "it is not a safetensors file");
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), length_bytes);
  require_of_file(length <= limits::header_bytes,
                  "its header of {} bytes is past the limit of {}, or it is not a safetensors file",
                  length, limits::header_bytes);
  require_of_file(length <= bytes.size() - length_bytes,
                  "it is truncated: its header needs {} bytes, and it has {}",
                  length_bytes + length, bytes.size());
  return bytes.slice(0, length_bytes + length);
}

struct Entry {
  int64_t begin;
  int64_t end;
  const std::string* name;
  Array array;
};

Entry read_entry(const std::string& name, const Json& json) {
  const std::string& dtype = as_text(member(json, "dtype"));
  const auto* row = std::ranges::find(dtype_names, dtype);
  if (row == dtype_names.end()) fail(ErrorKind::BadFile, "{} is not supported", in_quotes(dtype));
  Array array{static_cast<DType>(row - dtype_names.begin())};
  for (const Json& size : as_list(member(json, "shape"), limits::rank)) {
    array.shape.push_back(as_integer(size, 0, limits::size));
  }
  const Json::array_t& offsets = as_list(member(json, "data_offsets"));
  require_of_file(offsets.size() == 2, "it needs two offsets");
  const int64_t begin = as_integer(offsets[0], 0);
  const int64_t end = as_integer(offsets[1], 0);
  require_of_file(end - begin == count_bytes(array.dtype, array.shape),
                  "its offsets do not suit its shape");
  return {begin, end, &name, std::move(array)};
}

}  // namespace

Safetensors read_safetensors(const Bytes& bytes, const HeaderCheck& check) {
  const Bytes header = find_header(bytes);
  const Json json = within([] { return "its header is damaged"; },
                           [&] { return parse_json(header.text().substr(length_bytes)); });
  Safetensors contents;
  // MLX writes null where there is none.
  if (json.contains(metadata_key) && !json[metadata_key].is_null()) {
    for (const auto& [key, value] : as_object(json[metadata_key])) {
      contents.metadata[key] = as_text(value);
    }
  }
  if (check) check(header, contents.metadata);

  std::vector<Entry> entries;
  for (const auto& item : as_object(json)) {
    if (item.first == metadata_key) continue;
    entries.push_back(within([&] { return "the tensor " + in_quotes(item.first); },
                             [&] { return read_entry(item.first, item.second); }));
  }
  std::ranges::sort(entries, {}, [](const Entry& each) { return std::pair(each.begin, each.end); });
  uint64_t needed = header.size();
  for (const Entry& entry : entries) {
    require_of_file(header.size() + entry.begin == needed, "its tensors overlap or leave a gap");
    needed = header.size() + entry.end;
  }
  require_of_file(needed <= bytes.size(), "it is truncated: it needs {} bytes, and has {}", needed,
                  bytes.size());
  require_of_file(needed == bytes.size(), "it has {} bytes after its last tensor",
                  bytes.size() - needed);
  for (auto& [begin, end, name, array] : entries) {
    array.bytes = bytes.slice(header.size() + begin, end - begin);
    if (!array.view().is_dense()) array = Array::copy(array.view());
    contents.arrays.emplace(*name, std::move(array));
  }
  return contents;
}

std::vector<Bytes> write_safetensors(const Safetensors& contents) {
  Json json = Json::object();
  if (!contents.metadata.empty()) json[metadata_key] = contents.metadata;
  std::vector<Bytes> pieces(1);
  size_t offset = 0;
  // The format allows no gaps, so the widest elements come first to keep all of them aligned.
  for (const int width : {8, 4, 2, 1}) {
    for (const auto& [name, array] : contents.arrays) {
      if (size_in_bytes(array.dtype) != width) continue;
      require(name != metadata_key, "a tensor cannot be named {}", name);
      json[name] = {{"dtype", dtype_names.at(static_cast<size_t>(array.dtype))},
                    {"shape", array.shape},
                    {"data_offsets", {offset, offset + array.bytes.size()}}};
      offset += array.bytes.size();
      pieces.push_back(array.bytes);
    }
  }
  std::string header = std::string(length_bytes, '\0') + print_json(json);
  header.resize(checked::round_up(std::ssize(header), header_alignment), ' ');
  const uint64_t length = header.size() - length_bytes;
  require(length <= limits::header_bytes, "a header of {} bytes is past the limit of {}", length,
          limits::header_bytes);
  std::memcpy(header.data(), &length, length_bytes);
  pieces[0] = Bytes::copy(header);
  return pieces;
}

}  // namespace vitrify::file

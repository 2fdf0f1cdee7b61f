#include "file/npy.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <utility>

#include "base/error.h"
#include "base/text.h"

namespace vitrify::file {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view magic = "\x93NUMPY";
constexpr size_t version_bytes = 2;
/// NumPy's own limit.
constexpr size_t most_axes = 64;
/// NumPy starts the elements at a multiple of this.
constexpr size_t alignment = 64;

/// NumPy's code for a dtype: its kind, then its size.
struct Code {
  std::string_view text;
  DType dtype;
};

constexpr std::array<Code, 9> codes{{{"b1", DType::Bool},
                                     {"u1", DType::U8},
                                     {"i1", DType::I8},
                                     {"i2", DType::I16},
                                     {"i4", DType::I32},
                                     {"i8", DType::I64},
                                     {"f2", DType::F16},
                                     {"f4", DType::F32},
                                     {"f8", DType::F64}}};

template <typename... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  fail(ErrorKind::BadFile, format, std::forward<Args>(args)...);
}

[[noreturn]] void refuse_elements(std::string_view what) {
  refuse("the array holds {}, and Vitrify reads only {}", what,
         join(codes, ", ", [](const Code& code) { return name(code.dtype); }));
}

std::string_view describe_kind(std::string_view code) {
  switch (code.empty() ? '\0' : code.front()) {
    case 'O': return "Python objects";
    case 'S':
    case 'U': return "strings";
    case 'M':
    case 'm': return "dates or durations";
    case 'V': return "raw bytes";
    case 'c': return "complex numbers";
    case 'f': return "floats of extended precision";
    case 'u': return "wide unsigned integers";
    default: return "elements of an unknown dtype";
  }
}

struct Header {
  DType dtype;
  bool is_big_endian = false;
  bool is_column_major = false;
  Integers shape;
};

/// Reads the header, a Python literal: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
class HeaderParser {
 public:
  explicit HeaderParser(std::string_view text) : rest_(text) {}

  Header parse() {
    std::vector<std::string_view> missing{"descr", "fortran_order", "shape"};
    demand("{");
    items("}", [&] {
      const std::string_view key = string();
      if (std::erase(missing, key) == 0) malformed("each of its three keys once");
      demand(":");
      if (key == "descr") descriptor();
      if (key == "fortran_order") header_.is_column_major = boolean();
      if (key == "shape") shape();
    });
    if (!missing.empty()) malformed(fmt::format("the key '{}'", missing.front()));
    skip_spaces();
    if (!rest_.empty()) malformed("nothing after the dictionary");
    return header_;
  }

 private:
  [[noreturn]] static void malformed(std::string_view expected) {
    refuse("the .npy header is damaged: expected {}", expected);
  }

  void skip_spaces() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  bool accept(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void demand(std::string_view token) {
    if (!accept(token)) malformed(fmt::format("'{}'", token));
  }

  /// Items between commas, of which one may trail, and then `closer`.
  template <typename Item>
  void items(std::string_view closer, Item item) {
    while (!accept(closer)) {
      item();
      if (!accept(",")) return demand(closer);
    }
  }

  std::string_view string() {
    accept("u");  // Python 2 marks Unicode.
    const char quote = accept("'") ? '\'' : accept("\"") ? '"' : '\0';
    const size_t length = rest_.find(quote);
    if (quote == '\0' || length == std::string_view::npos) malformed("a string");
    const std::string_view text = rest_.substr(0, length);
    rest_.remove_prefix(length + 1);
    return text;
  }

  bool boolean() {
    if (accept("True")) return true;
    if (!accept("False")) malformed("True or False");
    return false;
  }

  void descriptor() {
    if (accept("[") || accept("(")) refuse_elements("records of a structured dtype");
    std::string_view text = string();
    header_.is_big_endian = text.starts_with('>');
    if (text.find_first_of("<>|=") == 0) text.remove_prefix(1);
    const auto code = std::ranges::find(codes, text, &Code::text);
    if (code == codes.end()) refuse_elements(describe_kind(text));
    header_.dtype = code->dtype;
  }

  void shape() {
    demand("(");
    items(")", [&] {
      if (header_.shape.size() == most_axes) refuse("the array has more than {} axes", most_axes);
      int64_t size = 0;
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), size);
      if (error != std::errc() || size < 0) malformed("a size");
      rest_.remove_prefix(end - rest_.data());
      accept("L");  // Python 2 marks long integers.
      header_.shape.push_back(size);
    });
  }

  std::string_view rest_;
  Header header_{};
};

/// The header's text, and all that follows it.
std::pair<std::string_view, Bytes> split(const Bytes& bytes) {
  if (bytes.text().starts_with("PK")) refuse("this is a zip archive, such as .npz, not .npy");
  if (!is_npy(bytes)) refuse("this is not a .npy file");
  size_t position = magic.size();
  const auto take = [&](size_t count) {
    if (count > bytes.size() - position) refuse("the file is truncated within its .npy header");
    return bytes.text().substr(std::exchange(position, position + count), count);
  };

  const std::string_view version = take(version_bytes);
  const auto major = static_cast<uint8_t>(version[0]);
  const auto minor = static_cast<uint8_t>(version[1]);
  if (major < 1 || major > 3 || minor != 0) {
    refuse("the .npy file has version {}.{}, and Vitrify reads 1.0, 2.0 and 3.0", major, minor);
  }
  // Version 3 differs from 2 only in how it encodes the names of a record's fields.
  uint32_t length = 0;
  take(major == 1 ? 2 : 4).copy(reinterpret_cast<char*>(&length), sizeof length);
  const std::string_view text = take(length);
  return {text, bytes.slice(position, bytes.size() - position)};
}

void check_size(const Header& header, size_t present) {
  const std::string type = describe(header.dtype, header.shape);
  size_t needed = 0;
  try {
    needed = count_bytes(header.dtype, header.shape);
  } catch (const Error&) {
    refuse("the .npy header is damaged: no array can be as large as {}", type);
  }
  if (present < needed) {
    refuse("the file is truncated: {} takes {} bytes, and {} are there", type, needed, present);
  }
  if (present > needed) {
    refuse("{} bytes follow the array {}: a .npy file must hold one array", present - needed, type);
  }
}

Integers column_major_strides(const Header& header) {
  Integers strides;
  int64_t stride = size_in_bytes(header.dtype);
  for (const int64_t size : header.shape) strides.push_back(std::exchange(stride, stride * size));
  return strides;
}

/// A copy with the bytes of each element reversed.
Bytes swap_bytes(const Bytes& elements, int width) {
  return Bytes::fill(elements.size(), [&](std::byte* swapped) {
    for (size_t start = 0; start < elements.size(); start += width) {
      const std::byte* element = elements.data() + start;
      std::reverse_copy(element, element + width, swapped + start);
    }
  });
}

}  // namespace

bool is_npy(const Bytes& bytes) { return bytes.text().starts_with(magic); }

Array read_npy(const Bytes& bytes) {
  auto [text, elements] = split(bytes);
  const Header header = HeaderParser(text).parse();
  check_size(header, elements.size());
  if (header.is_big_endian) elements = swap_bytes(elements, size_in_bytes(header.dtype));
  const View view{header.dtype, header.shape,
                  header.is_column_major ? column_major_strides(header) : Integers(),
                  const_cast<std::byte*>(elements.data())};
  return view.is_dense() ? Array{header.dtype, header.shape, elements} : Array::copy(view);
}

bool npy_can_hold(DType dtype) {
  return std::ranges::find(codes, dtype, &Code::dtype) != codes.end();
}

std::vector<Bytes> write_npy(const Array& array) {
  require(npy_can_hold(array.dtype), "a .npy file cannot hold {}", name(array.dtype));
  require(array.shape.size() <= most_axes, "a .npy file holds at most {} axes", most_axes);
  std::string text =
      fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                  size_in_bytes(array.dtype) == 1 ? '|' : '<',
                  std::ranges::find(codes, array.dtype, &Code::dtype)->text,
                  join(array.shape, ", ", [](int64_t size) { return std::to_string(size); }),
                  array.shape.size() == 1 ? "," : "");
  const size_t unpadded = magic.size() + version_bytes + sizeof(uint16_t) + text.size() + 1;
  text.append(-unpadded % alignment, ' ').push_back('\n');

  // With so few axes, the length always fits version 1's two bytes.
  std::string start(magic);
  start += {1, 0, static_cast<char>(text.size()), static_cast<char>(text.size() >> 8)};
  return {Bytes::copy(start + text), array.bytes};
}

}  // namespace vitrify::file

#include <sys/resource.h>

#include <csignal>
#include <numeric>

#include "../base/scratch_folder.h"
#include "file/checksum.h"
#include "samples.h"

namespace vitrify::file {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

Bytes container(const std::string& header, const std::string& data = "") {
  const uint64_t length = header.size();
  return Bytes::copy(std::string(reinterpret_cast<const char*>(&length), 8) + header + data);
}

Safetensors sample() {
  return {{{"note", "é"}},
          {{"bytes", {DType::U8, {3}, Bytes::copy("abc")}},
           {"empty", floats({0, 4}, {})},
           {"floats", floats({2}, {1, 2})},
           {"scalar", {DType::I64, {}, Bytes::copy("12345678")}}}};
}

TEST(Views, CopyThroughAnyStrides) {
  std::vector<int16_t> source(12);
  std::iota(source.begin(), source.end(), 0);
  const auto elements = [](const View& view) {
    const Array array = Array::copy(view);
    const auto* first = reinterpret_cast<const int16_t*>(array.bytes.data());
    return std::vector(first, first + array.bytes.size() / 2);
  };
  EXPECT_THAT(elements({DType::I16, {2, 3}, {2, 4}, &source[0]}), ElementsAre(0, 2, 4, 1, 3, 5));
  EXPECT_THAT(elements({DType::I16, {2, 2}, {-12, -2}, &source[11]}), ElementsAre(11, 10, 5, 4));
  EXPECT_THAT(elements({DType::I16, {2, 1, 2}, {0, 99, 2}, &source[1]}), ElementsAre(1, 2, 1, 2));
  EXPECT_THAT(elements({DType::I16, {}, {}, &source[7]}), ElementsAre(7));
  EXPECT_TRUE((View{DType::I16, {1, 3}, {99, 2}, &source[0]}.is_dense()));
  EXPECT_FALSE((View{DType::I32, {2}, {}, &source[1]}.is_dense()));
}

TEST(Safetensors, KeepTheirTensorsAlignedAndUncopied) {
  const Bytes bytes = joined(write_safetensors(sample()));
  const Safetensors read = read_safetensors(bytes);
  EXPECT_EQ(read.metadata, sample().metadata);
  ASSERT_EQ(read.arrays.size(), 4);
  for (const auto& [name, array] : sample().arrays) {
    const Array& same = read.arrays.at(name);
    EXPECT_EQ(describe(same.dtype, same.shape), describe(array.dtype, array.shape));
    EXPECT_EQ(same.bytes.text(), array.bytes.text());
    EXPECT_TRUE(same.bytes.data() > bytes.data() &&
                same.bytes.data() <= bytes.data() + bytes.size());
  }
}

TEST(Safetensors, CopyATensorThatIsMisaligned) {
  const Bytes bytes =
      container(R"({"a":{"dtype":"I32","shape":[1],"data_offsets":[0,4]}} )", "abcd");
  const Array array = read_safetensors(bytes).arrays.at("a");
  EXPECT_EQ(array.bytes.text(), "abcd");
  EXPECT_TRUE(array.view().is_dense());
}

TEST(Safetensors, TakeNullMetadataForNone) {
  const Safetensors contents = read_safetensors(container(
      R"({"__metadata__":null,"a":{"dtype":"I32","shape":[1],"data_offsets":[0,4]}})", "abcd"));
  EXPECT_TRUE(contents.metadata.empty());
  EXPECT_EQ(contents.arrays.at("a").bytes.text(), "abcd");
}

TEST(Safetensors, RefuseWhatIsMalformed) {
  const auto entry = [](const char* dtype, const char* shape, const char* offsets) {
    return container(fmt::format(R"({{"a":{{"dtype":"{}","shape":{},"data_offsets":{}}}}})", dtype,
                                 shape, offsets),
                     "abcd");
  };
  const std::vector<std::pair<Bytes, std::string>> cases{
      {Bytes(), "it is empty"},
      {Bytes::copy("just some words"), "not a safetensors file"},
      {Bytes::copy("\xff\xff\xff\xff\xff\xff\xff\xff{}"), "past the limit of 100000000"},
      {container("{,}"), "malformed"},
      {container("{\"a\":" + std::string(100'000, '[')), "past the limit of 128 levels"},
      {container(R"({"__metadata__":{"a":1}})"), "expected a string"},
      {entry("C64", "[1]", "[0,4]"), "'C64' is not supported"},
      {entry("U8", "[-4]", "[0,4]"), "outside the limits"},
      {entry("U8", "[4]", "[0,18446744073709551615]"), "outside the limits"},
      {entry("U8", "[4294967296,4294967296]", "[0,0]"), "overflows"},
      {entry("U8", "[5]", "[0,4]"), "do not suit its shape"},
      {entry("U8", "[3]", "[1,4]"), "gap"},
      {entry("U8", "[3]", "[0,3]"), "1 bytes after its last tensor"},
      {entry("U8", "[5]", "[0,5]"), "truncated"},
  };
  for (const auto& each : cases) {
    EXPECT_THAT([&] { read_safetensors(each.first); }, fails(ErrorKind::BadFile, each.second));
  }
}

TEST(Checksums, NoticesAChangeToAnyByteAndAnyTruncation) {
  const std::string text(joined(write_checksummed(sample())).text());
  EXPECT_EQ(read_checked(Bytes::copy(text)).arrays.size(), 4);
  for (size_t i = 0; i < text.size(); ++i) {
    for (const int bits : {0x01, 0x29, 0x80}) {
      std::string damaged = text;
      damaged[i] = static_cast<char>(damaged[i] ^ bits);
      EXPECT_THAT([&] { read_checked(Bytes::copy(damaged)); }, fails(ErrorKind::BadFile, "")) << i;
    }
    EXPECT_THAT([&] { read_checked(Bytes::copy(text.substr(0, i))); },
                fails(ErrorKind::BadFile, i == 0 ? "empty" : "truncated"));
  }
}

TEST(Checksums, NamesWhatAForeignOrNewerFileIs) {
  EXPECT_THAT([] { read_checked(joined(write_safetensors(sample()))); },
              fails(ErrorKind::BadFile, "holds no program"));
  EXPECT_THAT([] { read_checked(Bytes::copy("PK\3\4 and so on")); },
              fails(ErrorKind::BadFile, ".pt2"));
  const Bytes newer = container(
      R"({"__metadata__":{"format":"vitrify","format_version":"12"},"a":{"dtype":"F3"}})");
  EXPECT_THAT([&] { read_checked(newer); }, fails(ErrorKind::BadFile, "it is in format 12"));
}

class Files : public testing::Test {
 protected:
  static void write(const fs::path& path, std::string_view text) {
    write_atomically(path, std::array{Bytes::copy(text)});
  }

  const ScratchFolder scratch;
  const fs::path folder = scratch.path;
  const fs::path path = folder / "file";
};

TEST_F(Files, AreReplacedWithoutDisturbingAReader) {
  write(path, "old");
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink(path, folder / "link");
  const Bytes old = Bytes::map(path);
  write(folder / "link", "newer");
  old.release_pages();
  EXPECT_EQ(old.text(), "old");
  EXPECT_EQ(Bytes::map(path).text(), "newer");
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(Files, SurviveAWriteThatFails) {
  write(path, "old");
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{4, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  int number = 0;
  try {
    write(path, "far too long");
  } catch (const Error& error) {
    number = error.number();
  }
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  EXPECT_EQ(number, EFBIG);
  EXPECT_EQ(Bytes::map(path).text(), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
}

TEST_F(Files, AreNamedInErrors) {
  EXPECT_THAT([&] { Bytes::map(path); }, fails(ErrorKind::System, path.string() + ": No such"));
  EXPECT_THAT([&] { Bytes::map(folder); }, fails(ErrorKind::System, "Is a directory"));
  EXPECT_THAT([&] { write(path / "below", "x"); }, fails(ErrorKind::System, "below: No such"));
}

}  // namespace
}  // namespace vitrify::file

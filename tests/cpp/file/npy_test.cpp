// tests/python/native/test_npy.py reads what NumPy writes today. These are the files that it no
// longer writes, or never did.

#include "file/npy.h"

#include <gmock/gmock.h>

#include "base/error.h"

namespace vitrify::file {
namespace {

using namespace std::string_literals;
using testing::HasSubstr;

std::string npy(const std::string& header, const std::string& elements) {
  return "\x93NUMPY\x01\x00"s + static_cast<char>(header.size()) +
         static_cast<char>(header.size() >> 8) + header + elements;
}

std::string with_shape(const std::string& shape, const std::string& elements = "") {
  return npy("{'descr': '<i2', 'fortran_order': True, 'shape': " + shape + "}", elements);
}

Array read(const std::string& text) { return read_npy(Bytes::copy(text)); }

std::string refusal(const std::string& text) {
  try {
    read(text);
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::BadFile);
    return error.what();
  }
  return "it was read";
}

TEST(Npy, ReadsPython2sLongsAndUnicode) {
  const Array array =
      read(npy("{'descr': u'>i2', 'fortran_order': True, 'shape': (2L, 3L), }\n", "aAbBcCdDeEfF"));
  EXPECT_EQ(array.dtype, DType::I16);
  EXPECT_EQ(array.shape, (Integers{2, 3}));
  EXPECT_EQ(array.bytes.text(), "AaCcEeBbDdFf");
}

TEST(Npy, ReadsOtherWritersHeaders) {
  const Array array = read(npy(R"({"shape":(2,),"fortran_order":False,"descr":"u1"})", "ab"));
  EXPECT_EQ(array.dtype, DType::U8);
  EXPECT_EQ(array.bytes.text(), "ab");
}

TEST(Npy, SharesAlignedElementsAndCopiesOthers) {
  const std::string header = "{'descr': '<i4', 'fortran_order': False, 'shape': (1,)}";
  for (size_t padding = 0; padding < 4; ++padding) {
    const Bytes bytes = Bytes::copy(npy(header + std::string(padding, ' '), "abcd"));
    const Array array = read_npy(bytes);
    EXPECT_EQ(array.bytes.text(), "abcd");
    EXPECT_TRUE(array.view().is_dense());
    EXPECT_EQ(array.bytes.data() == bytes.data() + bytes.size() - 4, bytes.size() % 4 == 0);
  }
}

TEST(Npy, ReadsAnEmptyArrayWhoseOtherSizesAreVast) {
  const Array array = read(
      npy("{'descr': '>i2', 'fortran_order': True, 'shape': (2147483648, 1073741824, 0)}", ""));
  EXPECT_EQ(array.shape, (Integers{2147483648, 1073741824, 0}));
  EXPECT_EQ(array.bytes.size(), 0U);
}

TEST(Npy, RefusesEveryTruncation) {
  const std::string whole = with_shape("(1, 2)", "abcd");
  EXPECT_EQ(read(whole).bytes.text(), "abcd");
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(refusal(whole.substr(0, size)), HasSubstr(size < 6 ? "not a .npy" : "truncated"));
  }
}

TEST(Npy, RefusesImpossibleShapes) {
  EXPECT_THAT(refusal(with_shape("(-1,)")), HasSubstr("expected a size"));
  EXPECT_THAT(refusal(with_shape("(99999999999999999999,)")), HasSubstr("expected a size"));
  EXPECT_THAT(refusal(with_shape("(4294967296, 4294967296)")), HasSubstr("as large as"));
  EXPECT_THAT(refusal(with_shape("(4294967296, 4294967296, 0)")), HasSubstr("as large as"));
  std::string ones;
  for (int axis = 0; axis < 65; ++axis) ones += "1,";
  EXPECT_THAT(refusal(with_shape("(" + ones + ")", "ab")), HasSubstr("more than 64 axes"));
}

TEST(Npy, RefusesDamagedHeaders) {
  EXPECT_THAT(refusal(npy("{'descr': '<i2', 'shape': ()}", "ab")), HasSubstr("'fortran_order'"));
  EXPECT_THAT(refusal(with_shape("(), 'shape': ()", "ab")), HasSubstr("keys once"));
  EXPECT_THAT(refusal(with_shape("(), 'other': 1", "ab")), HasSubstr("keys once"));
  EXPECT_THAT(refusal(with_shape("(1 1)", "ab")), HasSubstr("expected ')'"));
  EXPECT_THAT(refusal(with_shape("()}", "ab")), HasSubstr("nothing after"));
  EXPECT_THAT(refusal(npy("{'descr", "")), HasSubstr("a string"));
  EXPECT_THAT(refusal(npy("{'fortran_order': 0}", "")), HasSubstr("True or False"));
  EXPECT_THAT(refusal("\x93NUMPY\x04\x00"s), HasSubstr("version 4.0"));
}

TEST(Npy, RefusesToWriteBfloat16) {
  EXPECT_THROW(write_npy({DType::BF16, {}, Bytes::copy("ab")}), Error);
}

}  // namespace
}  // namespace vitrify::file

#include "readers.h"

#include <algorithm>

#include "file/archive.h"
#include "file/checksum.h"
#include "file/npy.h"

namespace vitrify::fuzz {
namespace {

/// Calls `attempt` on the input at the start of a page, as a file is mapped, and at the end of one.
template <typename Attempt>
Outcome at_both_ends(std::string_view input, const Attempt& attempt) {
  const bool is_read = attempt(guarded_copy(input, GuardPage::Before));
  promise(attempt(guarded_copy(input, GuardPage::After)) == is_read,
          "an address changes no verdict");
  return is_read ? Outcome::Read : Outcome::Refused;
}

void check_survival(const file::Array& array, const file::Array& rewritten) {
  promise(std::ssize(array.bytes) == file::count_bytes(array.dtype, array.shape),
          "an array has the bytes that its shape needs");
  promise(array.view().is_dense(), "an array is aligned");
  promise(array.dtype == rewritten.dtype && array.shape == rewritten.shape &&
              array.bytes.text() == rewritten.bytes.text(),
          "what was read can be written and read again");
}

}  // namespace

file::Bytes guarded_copy(std::string_view bytes, GuardPage guard) {
  const std::shared_ptr<std::byte> memory = guarded_memory(bytes.size(), guard);
  std::ranges::copy(std::as_bytes(std::span(bytes)), memory.get());
  return {memory, {memory.get(), bytes.size()}};
}

std::string joined(const std::vector<file::Bytes>& pieces) {
  std::string whole;
  for (const file::Bytes& piece : pieces) whole += piece.text();
  return whole;
}

Outcome attempt_npy(std::string_view input) {
  return at_both_ends(input, [](const file::Bytes& bytes) {
    const auto array = unless_refused([&] { return file::read_npy(bytes); });
    if (!array) return false;
    check_survival(*array, file::read_npy(file::Bytes::copy(joined(file::write_npy(*array)))));
    return true;
  });
}

Outcome attempt_safetensors(std::string_view input) {
  return at_both_ends(input, [](const file::Bytes& bytes) {
    const auto contents = unless_refused([&] { return file::read_safetensors(bytes); });
    if (!contents) return false;
    const file::Safetensors rewritten =
        file::read_safetensors(file::Bytes::copy(joined(file::write_safetensors(*contents))));
    for (const auto& [name, array] : contents->arrays) {
      check_survival(array, rewritten.arrays.at(name));
    }
    return true;
  });
}

Outcome attempt_archive(std::string_view input) {
  const auto is_archive = [](std::string_view bytes) {
    return unless_refused([&] { return file::read_archive(guarded_copy(bytes, GuardPage::After)); })
        .has_value();
  };
  if (is_archive(input)) return Outcome::Read;
  const auto contents =
      unless_refused([&] { return file::read_safetensors(file::Bytes::copy(input)); });
  return contents && is_archive(joined(file::write_checksummed(*contents))) ? Outcome::Read
                                                                            : Outcome::Refused;
}

}  // namespace vitrify::fuzz

#include "base/build_id.h"

#include <link.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "base/checked.h"

// The linker defines it in each object, at the header that is loaded first.
// NOLINTNEXTLINE(*-reserved-identifier, *-identifier-naming)
extern "C" [[gnu::visibility("hidden")]] const ElfW(Ehdr) __ehdr_start;

namespace vitrify {

std::string_view build_id() {
  const char* image = reinterpret_cast<const char*>(&__ehdr_start);
  // Keeps the compiler from taking the header for all that there is.
  asm("" : "+r"(image));
  const std::span segments(reinterpret_cast<const ElfW(Phdr)*>(image + __ehdr_start.e_phoff),
                           __ehdr_start.e_phnum);
  for (const ElfW(Phdr) & segment : segments) {
    if (segment.p_type != PT_NOTE) continue;
    const auto first = std::ranges::find(segments, PT_LOAD, &ElfW(Phdr)::p_type);
    std::string_view notes(image + (segment.p_vaddr - first->p_vaddr), segment.p_filesz);
    const auto padded = [&](size_t bytes) {
      return static_cast<size_t>(
          checked::round_up(static_cast<int64_t>(bytes), static_cast<int64_t>(segment.p_align)));
    };
    for (ElfW(Nhdr) note{}; notes.size() >= sizeof note;) {
      std::memcpy(&note, notes.data(), sizeof note);
      const size_t content = padded(sizeof note + note.n_namesz);
      if (note.n_type == NT_GNU_BUILD_ID && notes.substr(sizeof note).starts_with("GNU"))
        return notes.substr(content, note.n_descsz);
      notes.remove_prefix(std::min(notes.size(), padded(content + note.n_descsz)));
    }
  }
  return {};
}

}  // namespace vitrify

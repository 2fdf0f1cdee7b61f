#include "region.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>

namespace ptx {

Region::Region(uint64_t device_address, uint64_t bytes) : address(device_address), size(bytes) {
  const uint64_t count = bytes / page_size + 1;
  mapped_ = count * (2 * page_size + sizeof(Page));
  void* mapping = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  // Sampled blocks touch memory sparsely.
  madvise(mapping, mapped_, MADV_NOHUGEPAGE);
  host = static_cast<uint8_t*>(mapping);
  flags = host + count * page_size;
  pages = reinterpret_cast<Page*>(flags + count * page_size);
  if (address == 0) address = reinterpret_cast<uint64_t>(host);
}

Region::~Region() { munmap(host, mapped_); }

void Region::define(uint64_t offset, uint64_t bytes) {
  for (const uint64_t end = offset + bytes; offset < end;) {
    const uint64_t length = std::min(end - offset, page_size - offset % page_size);
    Page& page = pages[offset / page_size];
    if (length == page_size) page.wholly_defined = true;
    if (!page.wholly_defined) {
      uint8_t* first = flags + offset;
      for (uint64_t i = 0; i < length; ++i) first[i] |= defined;
    }
    offset += length;
  }
}

void Region::copy(uint64_t offset, const Region& source, uint64_t source_offset, uint64_t bytes) {
  std::memmove(host + offset, source.host + source_offset, bytes);
  for (uint64_t done = 0; done < bytes;) {
    const uint64_t from = source_offset + done;
    const uint64_t length = std::min(bytes - done, page_size - from % page_size);
    if (source.pages[from / page_size].wholly_defined) {
      define(offset + done, length);
    } else {
      for (uint64_t i = 0; i < length; ++i) {
        flags[offset + done + i] |= source.flags[from + i] & defined;
      }
    }
    done += length;
  }
}

void Region::forget_stores() {
  if (!has_stores) return;
  for (uint64_t first = 0; first < size; first += page_size) {
    // A page that no launch has visited has no flag to clear.
    if (pages[first / page_size].attempt == 0) continue;
    uint8_t* page = flags + first;
    uint8_t any = 0;
    for (uint64_t i = 0; i < page_size; ++i) any |= page[i];
    if (!(any & stored_by_kernel)) continue;
    for (uint64_t i = 0; i < page_size; ++i) page[i] &= defined;
  }
  has_stores = false;
}

}  // namespace ptx

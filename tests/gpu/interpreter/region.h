#pragma once

#include <cstdint>

namespace ptx {

struct PageShadow;

// One allocation of global memory, and what is known about its bytes. Untouched pages cost nothing.
class Region {
 public:
  static constexpr uint64_t page_size = 4096;
  // The bits of `flags`, which has one entry for each byte.
  static constexpr uint8_t defined = 1, stored_by_kernel = 2;

  struct Page {
    PageShadow* shadow;      // Set only during a launch.
    uint32_t attempt;        // The attempt at a launch that `read_chunks` describes.
    uint16_t read_chunks;    // The sixteenths of the page that were read and left no record.
    uint32_t chain;          // The latest chain of launches that stored to the page,
    uint16_t stored_chunks;  // and the sixteenths that it stored to.
    bool wholly_defined;     // Overrides `flags`, so that weights need none.
  };

  // Kernels reach the bytes at `device_address` or, if that is zero, where the host does.
  Region(uint64_t device_address, uint64_t bytes);
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  bool contains(uint64_t first, uint64_t bytes) const {
    return first - address < size && bytes <= size - (first - address);
  }
  void define(uint64_t offset, uint64_t bytes);
  // Copies bytes together with whether they are defined.
  void copy(uint64_t offset, const Region& source, uint64_t source_offset, uint64_t bytes);
  void forget_stores();

  uint64_t address;
  uint64_t size;
  uint8_t* host;
  uint8_t* flags;
  Page* pages;
  bool has_stores = false;

 private:
  uint64_t mapped_;
};

}  // namespace ptx

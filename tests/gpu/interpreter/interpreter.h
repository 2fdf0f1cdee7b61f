// An interpreter of PTX that runs a warp at a time and checks every access to memory.
// It is not reentrant: run one launch at a time.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "fault.h"
#include "region.h"

namespace ptx {

using Extent = std::array<uint32_t, 3>;

struct Program;

struct Kernel {
  struct Parameter {
    uint32_t offset, size;
  };
  std::string name;
  std::vector<Parameter> parameters;
  uint32_t parameter_bytes = 0;
  uint32_t static_shared_bytes = 0;
  uint32_t most_threads = 1024;
  uint32_t required_threads = 0;  // Zero if any number will do.
  bool starts_early = false;      // Whether it waits for the kernel before it by itself.
  std::shared_ptr<const Program> program;
};

struct Module {
  int version = 0;  // 70 for PTX 7.0.
  int target = 0;   // 80 for sm_80.
  std::vector<Kernel> kernels;
};

// Throws a Fault that names the first thing that is not modelled.
Module load(std::string_view text);

// A request is one instruction of one warp. Widths are indexed by their logarithm: 1 to 16 bytes.
struct Counts {
  uint64_t blocks, instructions, matrix_instructions;
  uint64_t global_bytes[5], shared_bytes[5];
  // These four are counted only with Options::count_traffic.
  uint64_t global_requests, global_sectors, shared_requests, bank_conflicts;
};

struct Options {
  uint64_t sampled_blocks = 0;  // Zero runs all. A sample has the first and the last.
  bool check_unwritten_global = true;
  bool check_unwritten_shared = true;
  bool count_traffic = false;
  // Launches that may overlap have the same number. Zero is for one that overlaps no other.
  uint32_t chain = 0;
};

class AddressSpace {
 public:
  // The allocation that holds the address, if the launch may use it.
  virtual Region* find(uint64_t address) const = 0;

 protected:
  ~AddressSpace() = default;
};

struct Launch {
  Extent grid, block;
  uint32_t dynamic_shared_bytes;
  std::vector<uint8_t> parameters;
};

// Adds to `counts`. Throws a Fault that names the line, the block and the thread.
void run(const Kernel& kernel, const Launch& launch, const AddressSpace& memory,
         const Options& options, Counts& counts);

}  // namespace ptx

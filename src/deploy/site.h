#pragma once

#include <memory>
#include <string>

#include "compiler/compile.h"
#include "file/archive.h"

namespace vitrify::deploy {

struct CallOptions {
  size_t entry = 0;
  int threads = 0;
  std::vector<runtime::StepTime>* times = nullptr;  ///< Gets those of the last segment's steps.
  void* stream = nullptr;                           ///< CUDA's, on a GPU.
  /// Whether the outputs that a call allocates stay on its GPU.
  bool keeps_outputs_there = false;
};

/// Where a model's weights lie and its kernels run: this processor, or one GPU.
class Site {
 public:
  /// From "cpu", "cuda" or "cuda:1". Throws `ErrorKind::Device` if that GPU cannot be used.
  static std::shared_ptr<Site> named(std::string_view device);
  virtual ~Site() = default;

  /// Its GPU, if it is one.
  virtual std::optional<int> ordinal() const = 0;
  std::string name() const;

  virtual Compiled compile(const Graph& graph, const CompileOptions& options) const = 0;
  /// For one call. `weights` stands for their addresses.
  virtual std::unique_ptr<runtime::Device> open(const CallOptions& options, uint64_t weights) = 0;
  /// For work between calls. What it allocates may be kept.
  virtual std::unique_ptr<runtime::Device> open_for_upkeep(int threads) = 0;
  /// Whether an address is in its GPU's memory. Throws if it is in another's.
  virtual bool is_on_card(const void* address) const = 0;

  /// A row-major tensor there that is not initialised, and may be written.
  file::Array allocate(DType dtype, const Integers& shape);
};

/// A row-major tensor at the start of `memory`, which it keeps.
file::Array as_array(const std::shared_ptr<runtime::Memory>& memory, DType dtype,
                     const Integers& shape);

}  // namespace vitrify::deploy

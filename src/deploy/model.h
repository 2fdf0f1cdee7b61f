#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "compiler/compile.h"
#include "deploy/signature.h"
#include "deploy/site.h"

namespace vitrify::deploy {

using NamedViews = std::map<std::string, file::View>;

/// Reads and verifies a file, without compiling it. Errors name the path.
file::Archive open(const std::filesystem::path& path, const file::FilesHook& on_files = {});

/// A row-major tensor that is not initialised. Unlike other arrays, it may be written.
file::Array allocate(DType dtype, const Integers& shape);

class Loaded;

/// A saved program with machine code for this processor or a GPU, its weights prepared, and a
/// state. Any number of threads may use it at once; calls that use the state take turns.
///
/// Wherever `threads` is 0, it means as many as the process may use.
class Model {
 public:
  /// Compiles the first entry, unless it `is_lazy`. Each other is compiled when it is first called.
  explicit Model(file::Archive archive, int threads = 0, std::string_view device = "cpu",
                 bool is_lazy = false);
  ~Model();
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  /// A model with the same code and weights, and with state and random numbers of its own. That
  /// state starts as `reset_state` leaves it.
  std::unique_ptr<Model> session() const;

  Site& site() const;
  const std::vector<file::Entry>& entries() const;
  /// Throws if there is none of this name.
  size_t find_entry(std::string_view name) const;
  const std::map<std::string, file::Bytes>& files() const;
  const Signature& signature(size_t entry = 0) const;
  /// Compiles the entry, unless that has been done.
  CompileReport report(const CallOptions& options = {}) const;
  int64_t prepared_bytes() const;

  /// Inputs and outputs may have any strides. Each output has the shape that the signature gives
  /// for these inputs, and overlaps nothing else. An input that is written may overlap no other.
  /// A call that is refused changes nothing. One that meets a bad index or divisor may have updated
  /// the state.
  ///
  /// On a GPU, each tensor may be the card's or the host's. If all are the card's and there is no
  /// state, the work is only queued.
  void run(std::span<const file::View> inputs, std::span<const file::View> outputs,
           const CallOptions& options = {});
  /// The same, with outputs that it allocates, and whose shapes may therefore depend on data.
  std::vector<file::Array> call(std::span<const file::View> inputs,
                                const CallOptions& options = {});

  /// Later calls draw the words that PyTorch's generator on the CPU would, after this seed.
  void seed(uint64_t seed);

  /// The type of each tensor that `refit` takes, state included, by each of its names.
  std::map<std::string, Type> refittable() const;
  /// Copies new values for some of them. If it throws, nothing has changed. Every session gets
  /// the weights; only this one gets the state, and the others when they are reset.
  void refit(const NamedViews& tensors, int threads = 0);

  /// A copy of the tensors that calls update.
  std::map<std::string, file::Array> state() const;
  /// Returns the state to what it was when loaded, or last refitted.
  void reset_state();

  /// What to save: the weights and the state as they are now.
  file::Archive archive() const;

 private:
  struct State;
  explicit Model(std::shared_ptr<Loaded> loaded);
  /// An output with no address is allocated, and returned.
  std::vector<file::Array> execute(Integers sizes, std::span<void* const> addresses,
                                   const CallOptions& options, runtime::Device& device);
  std::unique_ptr<runtime::Device> open_device(CallOptions options) const;

  std::shared_ptr<Loaded> loaded_;
  std::unique_ptr<State> state_;
};

}  // namespace vitrify::deploy

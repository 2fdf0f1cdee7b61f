#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "compiler/compile.h"
#include "deploy/signature.h"

namespace vitrify::deploy {

using NamedViews = std::map<std::string, file::View>;

/// Reads and verifies a file, without compiling it. Errors name the path.
file::Archive open(const std::filesystem::path& path);

/// A saved program with machine code for this processor, and its weights prepared. Any number of
/// threads may use it at once; calls of one that has state take turns.
///
/// Wherever `threads` is 0, it means as many as the process may use.
class Model {
 public:
  explicit Model(file::Archive archive, int threads = 0);
  ~Model();
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  const Signature& signature() const;
  const CompileReport& report() const;
  int64_t prepared_bytes() const;

  /// Inputs and outputs may have any strides. Each output has the shape that the signature gives
  /// for these inputs, and overlaps nothing else. An input that is written may overlap no other.
  /// A call that is refused changes nothing. One that meets a bad index or divisor may have updated
  /// the state.
  void run(std::span<const file::View> inputs, std::span<const file::View> outputs, int threads = 0,
           std::vector<runtime::StepTime>* times = nullptr);

  /// The type of each tensor that `refit` takes, state included, by each of its names.
  std::map<std::string, Type> refittable() const;
  /// Copies new values for some of them. If it throws, nothing has changed.
  void refit(const NamedViews& tensors, int threads = 0);

  /// A copy of the tensors that calls update.
  std::map<std::string, file::Array> state() const;
  /// Returns the state to what it was when loaded, or last refitted.
  void reset_state();

  /// What to save: the weights and the state as they are now.
  file::Archive archive() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace vitrify::deploy

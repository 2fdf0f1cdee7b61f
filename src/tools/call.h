#pragma once

#include <vector>

#include "commands.h"
#include "deploy/model.h"

namespace vitrify::run {

/// The program, with the entry that is to be called as its first.
file::Archive open_entry(const CallArguments& arguments);

/// For each port, its array if a file or a text gives one.
std::vector<std::optional<file::Array>> given_inputs(const CallArguments& arguments,
                                                     const file::Archive& archive,
                                                     const deploy::Signature& signature);

/// What a call produces: the outputs, and then the inputs that it overwrites.
std::vector<deploy::Port> result_ports(const deploy::Signature& signature);

/// The tensors of one call, which can be made again and again.
class Call {
 public:
  /// Checks the inputs, and allocates the results whose shapes follow from them.
  Call(const deploy::Signature& signature, std::vector<file::Array> inputs);

  /// Gives the inputs that a run has overwritten their first values again.
  void restore();
  void run(deploy::Model& model, int threads);

  const std::vector<file::Array>& inputs() const { return inputs_; }
  /// One for each of `result_ports`.
  const std::vector<file::Array>& results() const { return results_; }

 private:
  std::vector<file::Array> inputs_;
  std::vector<file::Array> results_;
  std::vector<file::View> input_views_;
  std::vector<file::View> output_views_;
  std::vector<size_t> written_;  ///< Positions among the inputs, whose views are of copies.
  bool knows_output_shapes_;
};

}  // namespace vitrify::run

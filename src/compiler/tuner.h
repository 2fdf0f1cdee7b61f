#pragma once

#include <optional>

#include "compiler/compile.h"
#include "cpu/schedule/kernel.h"
#include "cpu/select/winograd.h"

namespace vitrify {

/// Times alternatives on made-up data, with the weights out of the caches as they are in a real
/// model. Every timing is kept on disk, so the same choices are made the next time.
class Tuner {
 public:
  Tuner(const cpu::Target& target, int threads) : target_(target), threads_(threads) {}

  /// The seconds that each graph takes. They have no symbols, and agree in the inputs and the
  /// outputs that they have in common.
  std::vector<double> time_graphs(const std::vector<Graph>& graphs);

  /// The seconds that a convolution takes directly, and then by each of Winograd's `variants`.
  std::vector<double> time_convolution(const Graph& graph, Value convolution,
                                       const std::vector<cpu::WinogradVariant>& variants);

  /// Gives each heavy kernel of `plan` the fastest of a few schedules.
  void tune(const Graph& graph, cpu::Plan& plan);

  /// How many alternatives were really timed.
  int timed() const { return timed_; }

 private:
  struct Trial;
  std::vector<double> times(const std::string& subject, const std::function<Trial()>& prepare);

  cpu::Target target_;
  int threads_;
  int timed_ = 0;
  std::map<Digest, std::vector<double>> known_;
};

}  // namespace vitrify

#include "compiler/kernel_table.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <future>

#include "base/fork.h"
#include "base/interruption.h"
#include "codegen/headroom.h"
#include "cpu/device/parallel.h"
#include "graph/analysis.h"

namespace vitrify {
namespace {

/// More only add LLVM's memory.
constexpr int most_useful_threads = 16;

}  // namespace

// These are not `parallel`'s threads, since what LLVM keeps for a thread should go when the work is
// done.
void share_out(int count, int most_threads, const std::function<void(int)>& work) {
  std::atomic<int> next = 0;
  const auto serve = [&] {
    try {
      for (int number = next++; number < count; number = next++) {
        allow_interruption();
        const ForkGuard guard;  // LLVM has locks of its own.
        work(number);
      }
    } catch (...) {
      next = count;
      throw;
    }
  };
  const int threads = codegen::threads_with_headroom(
      std::min({cpu::available_threads(), most_threads, most_useful_threads, count}));
  std::vector<std::future<void>> others;
  // A thread that the system refuses is deferred, and then finds nothing left to do.
  while (std::ssize(others) + 1 < threads) {
    others.push_back(std::async(std::launch::async | std::launch::deferred, serve));
  }
  serve();
  for (std::future<void>& other : others) other.get();
}

PerValue<bool> find_data(const Graph& graph, std::optional<int> counter) {
  PerValue<bool> is_data(graph);
  for (const Value value : graph.values()) {
    const Node& node = graph[value];
    const auto* input = node.as<op::Input>();
    is_data[value] =
        input ? input->position != counter
              : std::ranges::any_of(node.operands, [&](Value v) -> bool { return is_data[v]; });
  }
  return is_data;
}

bool faults_by_data(const Graph& graph, const PerValue<bool>& is_data, const fusion::Slots& step) {
  return std::ranges::any_of(step.work, [&](Value value) {
    const Node& node = graph[value];
    if (!may_raise(node)) return false;
    // The indices, or the divisor.
    const std::span deciding = std::span(node.operands).subspan(node.is<op::Scatter>() ? 2 : 1);
    return std::ranges::any_of(deciding, [&](Value operand) -> bool { return is_data[operand]; });
  });
}

}  // namespace vitrify

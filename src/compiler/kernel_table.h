#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include <atomic>
#include "compiler/compile.h"
#include "compiler/receipts.h"
#include "fusion/plan.h"
#include "graph/regions.h"
#include "runtime/executable.h"

namespace vitrify {

/// Shares out the calls of `work` for each number below `count`. After a failure none starts.
void share_out(int count, int most_threads, const std::function<void(int)>& work);

/// The values that depend on the contents of an input, other than a loop's `counter`.
PerValue<bool> find_data(const Graph& graph, std::optional<int> counter);
/// Whether one of those is an index or an integer divisor in `step`.
bool faults_by_data(const Graph& graph, const PerValue<bool>& is_data, const fusion::Slots& step);

/// The code for all the plans of one compilation. Kernels that are equal are built once.
template <typename Scheduled>
class KernelTable {
 public:
  using Plan = fusion::Plan<Scheduled>;

  void request(const Plan& plan) {
    for_each_kernel(plan, [&](const Scheduled& kernel) { kernels_.try_emplace(kernel); });
  }

  /// Generates and compiles each distinct kernel for which no earlier process left a receipt.
  void build(const auto& target, const CompileOptions& options) {
    std::vector<typename Kernels::value_type*> pending;
    for (auto& entry : kernels_) pending.push_back(&entry);
    std::vector<std::string> listings(pending.size());
    const Receipts known = options.identity ? find_receipts(*options.identity) : Receipts();
    std::vector<std::pair<Digest, codegen::Receipt>> receipts(pending.size());
    share_out(distinct(), options.most_threads, [&](int number) {
      auto& [kernel, compiled] = *pending[number];
      auto& [name, receipt] = receipts[number];
      const std::string text = to_string(kernel);
      name = digest(std::to_string(number) + text);
      if (const auto found = known.find(name); found != known.end()) {
        receipt = found->second;
        compiled = reload(kernel, target, receipt);
      }
      if (!compiled) {
        compiled = compile(kernel, target, receipt);
        ++emitted_;
      }
      compiled->text = text;
      compiled->tasks = kernel.task_count();
      compiled->multiply_adds = summarize(kernel).multiply_adds;
      if (!options.observer) return;
      listings[number] = compiled->text + '\n' + module_of(kernel, target).assembly() + '\n';
    });
    if (options.identity && emitted_ > 0) {
      keep_receipts(*options.identity, {receipts.begin(), receipts.end()});
    }
    if (options.observer) options.observer("assembly", join(listings, "", std::identity()));
  }

  /// A plan that was requested, as commands.
  std::shared_ptr<const runtime::Executable> link(const Graph& graph, const Plan& plan) const {
    int number = 0;
    return link(graph, plan, std::nullopt, number);
  }

  int distinct() const { return static_cast<int>(kernels_.size()); }
  /// For how many it built IR.
  int emitted() const { return emitted_; }
  /// How many no cache held.
  int compiled() const {
    return static_cast<int>(
        std::ranges::count_if(kernels_, [](const auto& entry) { return entry.second->is_new; }));
  }

 private:
  using Kernels = std::map<Scheduled, std::shared_ptr<runtime::CompiledKernel>>;

  std::shared_ptr<const runtime::Executable> link(const Graph& graph, const Plan& plan,
                                                  std::optional<int> counter, int& number) const {
    namespace command = runtime::command;
    const PerValue<bool> is_data = find_data(graph, counter);
    std::vector<runtime::Command> commands;
    for (const fusion::Step<Scheduled>& step : plan.steps) {
      const auto region = [&](size_t side, std::optional<int> own_counter = std::nullopt) {
        return link(*step.regions()[side].graph, step.regions()[side].plan, own_counter, number);
      };
      runtime::Command each{{}, step.buffers, step.origins};
      if (step.is_kernel()) {
        each.action = command::Run{kernels_.at(step.kernel()), number++,
                                   faults_by_data(graph, is_data, step), step.joins_previous};
      } else if (step.regions().size() == 2) {
        each.action = command::Branch{{region(0), region(1)}};
      } else {
        const std::optional<Extent> trips = trip_count(graph, graph[step.values.front()]);
        each.action = command::Repeat{region(0, trips ? std::optional(1) : std::nullopt), trips};
      }
      commands.push_back(std::move(each));
    }
    return std::make_shared<const runtime::Executable>(runtime::Interface::of(graph), plan.buffers,
                                                       std::move(commands));
  }

  Kernels kernels_;
  std::atomic<int> emitted_ = 0;
};

}  // namespace vitrify

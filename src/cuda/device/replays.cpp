#include "cuda/device/replays.h"

#include <algorithm>
#include <mutex>

#include "base/error.h"

namespace vitrify::cuda {
namespace {

/// Launching fewer kernels takes no longer than launching a graph.
constexpr size_t least_launches = 3;
/// Enough for a server's buckets, or for the blocks of a model that share a program.
constexpr size_t most_graphs = 64;
constexpr size_t most_seen = 2 * most_graphs;
/// After this many captures of a library's have failed, no more are tried.
constexpr int most_failures = 3;

uint64_t structure_of(std::span<const Work> work, Stream stream) {
  std::vector<int64_t> words{reinterpret_cast<int64_t>(stream)};
  for (const Work& each : work) {
    words.push_back(reinterpret_cast<int64_t>(each.function) + (each.is_last_check ? 1 : 0));
    if (!each.kernel->product) continue;
    words.push_back(reinterpret_cast<int64_t>(each.kernel));
    words.insert(words.end(), each.arguments.begin(), each.arguments.end());
  }
  return hash_bytes(words.data(), words.size() * sizeof(int64_t));
}

struct GraphDeleter {
  void operator()(CudaGraph graph) const {
    release_on(*card, [&] { driver().destroy_graph(graph); });
  }
  const Card* card;
};
using OwnedGraph = std::unique_ptr<GraphHandle, GraphDeleter>;

}  // namespace

/// It is built node by node, since a capture would forbid things to other threads.
class Replays::Replay {
 public:
  Replay(Card& card, Stream stream, std::span<const Work> work, Library* library)
      : card_(card),
        work_(work.begin(), work.end()),
        last_check_(std::make_shared<Marker>(card, false)) {
    const DespiteCaptures allowed;
    CudaGraph graph = nullptr;
    driver().create_graph(&graph, 0);
    graph_ = {graph, {&card}};
    GraphNode last = nullptr;
    const auto add = [&](const auto& function, auto contents) {
      GraphNode before = last;
      function(&last, graph, before ? &before : nullptr, before ? 1 : 0, contents);
    };
    bool follows_kernel = false;
    for (const Work& each : work) {
      if (each.kernel->product) {
        library->capture(each, card.twin_of(stream),
                         [&](CudaGraph child) { add(driver().add_graph_node, child); });
      } else {
        const api::KernelNode node = each.as_node(parameters_);
        GraphNode before =
            follows_kernel && each.kernel->starts_early ? std::exchange(last, nullptr) : nullptr;
        add(driver().add_kernel_node, &node);
        const api::EarlyStart edge;
        if (before != nullptr) driver().add_edges(graph, &before, &last, &edge, 1);
      }
      nodes_.push_back(last);
      follows_kernel = !each.kernel->product && !each.is_last_check;
      if (each.is_last_check) add(driver().add_event_node, last_check_->event());
    }
    driver().instantiate(&executable_, graph, 0);
  }

  ~Replay() {
    release_on(card_, [&] { driver().destroy_executable_graph(executable_); });
  }
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;

  /// An update does not affect the launches that came before it.
  std::shared_ptr<const Marker> launch(Stream stream, std::span<const Work> work) {
    for (size_t i = 0; i < work.size(); ++i) {
      if (work[i] == work_[i]) continue;
      const api::KernelNode node = work[i].as_node(parameters_);
      driver().update_kernel_node(executable_, nodes_[i], &node);
      work_[i] = work[i];
    }
    driver().launch_graph(executable_, stream);
    return last_check_;
  }

 private:
  const Card& card_;
  std::vector<Work> work_;  ///< As the nodes have it.
  std::shared_ptr<const Marker> last_check_;
  OwnedGraph graph_{nullptr, {}};  ///< Its nodes name those of the executable.
  std::vector<GraphNode> nodes_;
  ExecutableGraph executable_ = nullptr;
  Parameters parameters_;
};

Replays::Replays() = default;
Replays::~Replays() = default;

/// A variant that is new, as each length of a growing KV cache is, takes over the latest graph of
/// its structure. One that has come before is worth its own.
std::unique_ptr<Replays::Replay> Replays::take(const Key& key, bool& repeats) {
  const std::scoped_lock lock(mutex_);
  auto found = std::ranges::find(idle_, key, &decltype(idle_)::value_type::first);
  if (found == idle_.end()) {
    repeats = std::ranges::count(seen_, key) > 0;
    if (!repeats) {
      found = std::ranges::find_if(
          idle_, [&](const auto& each) { return each.first.structure == key.structure; });
      repeats = std::ranges::count(seen_, key.structure, &Key::structure) > 0;
      seen_.push_back(key);
      if (seen_.size() > most_seen) seen_.pop_front();
    }
    repeats = repeats && failures_ < most_failures;
  }
  if (found == idle_.end()) return nullptr;
  std::unique_ptr<Replay> replay = std::move(found->second);
  idle_.erase(found);
  return replay;
}

void Replays::put_back(const Key& key, std::unique_ptr<Replay> replay) {
  std::unique_ptr<Replay> oldest;
  const std::scoped_lock lock(mutex_);
  idle_.emplace_front(key, std::move(replay));
  if (idle_.size() <= most_graphs) return;
  oldest = std::move(idle_.back().second);
  idle_.pop_back();
}

std::shared_ptr<const Marker> Replays::launch(Card& card, Stream stream, std::span<const Work> work,
                                              uint64_t variant, Library* library) {
  if (work.size() < least_launches) return nullptr;
  const Key key{structure_of(work, stream), variant};
  bool repeats = false;
  std::unique_ptr<Replay> replay = take(key, repeats);
  if (!replay) {
    const auto is_foreign = [](const Work& each) { return each.kernel->product.has_value(); };
    const bool captures = std::ranges::any_of(work, is_foreign);
    if (!repeats || (captures && !library->can_capture())) return nullptr;
    try {
      replay = std::make_unique<Replay>(card, stream, work, library);
    } catch (const Error&) {
      if (!captures) throw;
      const std::scoped_lock lock(mutex_);
      ++failures_;
      return nullptr;
    }
  }
  std::shared_ptr<const Marker> last_check = replay->launch(stream, work);
  put_back(key, std::move(replay));
  return last_check;
}

}  // namespace vitrify::cuda

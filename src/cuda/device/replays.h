#pragma once

#include <deque>
#include <list>
#include <memory>

#include "cuda/device/work.h"

namespace vitrify::cuda {

/// The CUDA graphs of one program. Work that repeats is launched as one of them.
///
/// A graph owns no tensor and no arena. Each call brings its own, and the nodes whose arguments
/// have changed are updated. So a result is never overwritten, and a graph that waits costs no
/// memory but the driver's. Only a library's nodes cannot be updated: if their addresses change,
/// that is other work.
///
/// Any number of threads may use it at once.
class Replays {
 public:
  Replays();
  ~Replays();
  Replays(const Replays&) = delete;
  Replays& operator=(const Replays&) = delete;

  /// `variant` stands for what would change many nodes and is likely to come back: the sizes, the
  /// weights and the arena.
  ///
  /// Gives nothing if the caller must launch the work itself. Otherwise it gives the point that
  /// follows the last check.
  std::shared_ptr<const Marker> launch(Card& card, Stream stream, std::span<const Work> work,
                                       uint64_t variant, Library* library);

 private:
  class Replay;
  struct Key {
    uint64_t structure;  ///< What no update can change.
    uint64_t variant;
    bool operator==(const Key&) const = default;
  };

  std::unique_ptr<Replay> take(const Key& key, bool& repeats);
  void put_back(const Key& key, std::unique_ptr<Replay> replay);

  BriefMutex mutex_;
  std::list<std::pair<Key, std::unique_ptr<Replay>>> idle_;  ///< The latest first.
  std::deque<Key> seen_;
  int failures_ = 0;
};

}  // namespace vitrify::cuda

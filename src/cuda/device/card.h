#pragma once

#include <array>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/fork.h"
#include "base/hash.h"
#include "cuda/arch.h"
#include "cuda/device/driver.h"

namespace vitrify::cuda {

struct CardFacts {
  std::string name;
  Target target;
  double hertz;             ///< At most.
  double bytes_per_second;  ///< Of its memory, at most.

  /// Why Vitrify cannot use it, or nothing.
  std::string obstacle() const;
};

/// Each card that the process can see. It makes no context.
std::vector<CardFacts> find_cards();

/// What a call shares with the card, in pinned memory of the host.
struct Mailbox {
  std::array<uint32_t, 2> faults;  ///< A word for each bit of `Fault`.
  uint32_t condition;

  /// Clears the faults, and gives them as an error word.
  uint32_t take_faults();
};

/// Lets this thread make the calls that another's capture would otherwise forbid it.
class DespiteCaptures {
 public:
  DespiteCaptures() { driver().exchange_capture_mode(&mode_); }
  ~DespiteCaptures() { exchange_.unchecked(&mode_); }
  DespiteCaptures(const DespiteCaptures&) = delete;
  DespiteCaptures& operator=(const DespiteCaptures&) = delete;

 private:
  DriverFunction<int*> exchange_ = driver().exchange_capture_mode;
  int mode_ = api::capture_mode_relaxed;
};

/// One GPU, in the primary context that PyTorch uses too. It lasts as long as the process.
class Card {
 public:
  /// Throws `ErrorKind::Device` if the card is missing or too old, or the process is a forked
  /// child.
  static Card& open(int ordinal);

  const Target& target() const { return target_; }

  /// Makes the card's context the thread's while it lives.
  class Current {
   public:
    explicit Current(const Card& card);
    ~Current();
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
  };

  /// The kernel for `key`, whose PTX is asked for only the first time. It is never unloaded, since
  /// a graph that the user has captured may launch it at any time.
  Function load(const Digest& key, const std::function<std::string()>& ptx, int64_t shared_bytes);

  /// A stream on which to capture work that will run on `stream`. Nothing else uses it, so a
  /// library gives it a workspace of its own.
  Stream twin_of(Stream stream);

  /// A clear mailbox, to be given back clear once no kernel can write to it.
  Mailbox* borrow_mailbox();
  void give_back(Mailbox* mailbox);
  /// That of all the launches which were captured, and for which nothing can wait.
  Mailbox& mailbox_of_captures() const { return *captures_; }

 private:
  explicit Card(int ordinal);

  Target target_;
  Context context_ = nullptr;
  BriefMutex mutex_;
  std::map<Digest, Function> functions_;
  std::map<Stream, Stream> twins_;
  std::vector<Mailbox*> free_mailboxes_;
  Mailbox* captures_;
};

}  // namespace vitrify::cuda

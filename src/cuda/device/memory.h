#pragma once

#include "cuda/device/device.h"

/// A card's memory, where there is no PyTorch to give it.
namespace vitrify::cuda {

/// Any stream may use it. Freeing it waits for the card.
std::shared_ptr<Allocation> allocate_lasting(Card& card, size_t bytes);

/// The memory of calls, which it keeps from one to the next.
class Pool {
 public:
  explicit Pool(Card& card);
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  /// It is for work on `stream`, and is freed in order with that.
  std::shared_ptr<Allocation> allocate(size_t bytes, Stream stream) const;

 private:
  Card& card_;
  MemoryPool pool_ = nullptr;
};

/// The card in whose memory an address lies, or nothing if that is the host's.
std::optional<int> card_holding(const void* address);

}  // namespace vitrify::cuda

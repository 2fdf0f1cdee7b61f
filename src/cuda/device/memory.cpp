#include "cuda/device/memory.h"

#include <algorithm>

namespace vitrify::cuda {
namespace {

class OwnMemory final : public Allocation {
 public:
  /// With no pool, it is lasting.
  OwnMemory(Card& card, size_t bytes, MemoryPool pool, Stream stream)
      : card_(card), is_pooled_(pool != nullptr), stream_(stream) {
    const Card::Current current(card);
    void* address = nullptr;
    // The driver refuses a size of 0.
    const size_t room = std::max<size_t>(bytes, 1);
    if (is_pooled_) {
      driver().allocate_from_pool(&address, room, pool, stream);
    } else {
      const DespiteCaptures allowed;
      driver().allocate(&address, room);
    }
    data_ = static_cast<std::byte*>(address);
    size_ = bytes;
  }

  ~OwnMemory() override {
    release_on(card_,
               [&] { is_pooled_ ? driver().free_in_order(data_, stream_) : driver().free(data_); });
  }

  void use_on_current_stream() const override {}

 private:
  const Card& card_;
  bool is_pooled_;
  Stream stream_;
};

}  // namespace

std::shared_ptr<Allocation> allocate_lasting(Card& card, size_t bytes) {
  return std::make_shared<OwnMemory>(card, bytes, nullptr, nullptr);
}

Pool::Pool(Card& card) : card_(card) {
  const Card::Current current(card);
  const api::PoolProperties properties{.ordinal = card.target().ordinal.value()};
  driver().create_pool(&pool_, &properties);
  uint64_t kept_bytes = UINT64_MAX;
  driver().set_pool_attribute(pool_, api::pool_release_threshold, &kept_bytes);
}

Pool::~Pool() {
  release_on(card_, [&] { driver().destroy_pool(pool_); });
}

std::shared_ptr<Allocation> Pool::allocate(size_t bytes, Stream stream) const {
  return std::make_shared<OwnMemory>(card_, bytes, pool_, stream);
}

std::optional<int> card_holding(const void* address) {
  // An address that the driver does not know leaves zeros.
  unsigned type = 0;
  int ordinal = 0;
  const std::array attributes{api::pointer_memory_type, api::pointer_device_ordinal};
  std::array<void*, 2> answers{&type, &ordinal};
  driver().describe_pointer(attributes.size(), attributes.data(), answers.data(), address);
  return type == api::memory_of_device ? std::optional(ordinal) : std::nullopt;
}

}  // namespace vitrify::cuda

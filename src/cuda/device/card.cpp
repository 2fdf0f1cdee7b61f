#include "cuda/device/card.h"

#include <atomic>
#include <memory>
#include <mutex>

#include "base/error.h"
#include "codegen/backend.h"

namespace vitrify::cuda {
namespace {

/// About a page of them.
constexpr size_t mailboxes_at_a_time = 256;

int count_cards() {
  int count = 0;
  driver().count_devices(&count);
  return count;
}

int handle_of(int ordinal) {
  if (ordinal < 0 || ordinal >= count_cards()) {
    fail(ErrorKind::Device, "there is no cuda:{}; the driver finds {} GPUs", ordinal,
         count_cards());
  }
  int handle = 0;
  driver().find_device(&handle, ordinal);
  return handle;
}

CardFacts describe(int ordinal) {
  const int handle = handle_of(ordinal);
  const auto attribute = [&](int which) {
    int value = 0;
    driver().device_attribute(&value, which, handle);
    return value;
  };
  std::array<char, 256> name{};
  driver().device_name(name.data(), name.size() - 1, handle);
  return {name.data(),
          {.multiprocessors = attribute(api::multiprocessor_count),
           .shared_bytes = attribute(api::most_shared_memory_per_block),
           .ordinal = ordinal,
           .capability = attribute(api::capability_major) * 10 + attribute(api::capability_minor),
           .driver = driver_version()},
          attribute(api::kilohertz) * 1e3,
          // Memory moves data on both edges of its clock.
          attribute(api::memory_kilohertz) * 2e3 * attribute(api::memory_bus_bits) / 8};
}

BriefMutex opening;
/// Never destroyed, as tensors may die after the static objects.
auto& cards = *new std::map<int, std::unique_ptr<Card>>;

}  // namespace

std::string CardFacts::obstacle() const {
  const int capability = target.capability;
  if (capability >= least_capability) return "";
  return fmt::format("cuda:{} ({}) has compute capability {}.{}, and Vitrify needs {}.0 or later",
                     target.ordinal.value(), name, capability / 10, capability % 10,
                     least_capability / 10);
}

std::vector<CardFacts> find_cards() {
  std::vector<CardFacts> all;
  for (int ordinal = 0; ordinal < count_cards(); ++ordinal) all.push_back(describe(ordinal));
  return all;
}

uint32_t Mailbox::take_faults() {
  uint32_t word = 0;
  for (size_t bit = 0; bit < faults.size(); ++bit) {
    if (std::atomic_ref(faults[bit]).exchange(0) != 0) word |= 1U << bit;
  }
  return word;
}

Card& Card::open(int ordinal) {
  driver();
  if (!is_driver_started()) {
    fail(ErrorKind::Device,
         "CUDA cannot be used in a process that was forked after it started; use the 'spawn' start "
         "method");
  }
  const std::scoped_lock lock(opening);
  std::unique_ptr<Card>& card = cards[ordinal];
  if (!card)
    card.reset(new Card(ordinal));  // NOLINT(modernize-make-unique): the constructor is private
  return *card;
}

Card::Card(int ordinal) {
  const CardFacts facts = describe(ordinal);
  if (!facts.obstacle().empty()) fail(ErrorKind::Device, "{}", facts.obstacle());
  target_ = facts.target;
  driver().retain_primary_context(&context_, handle_of(ordinal));
  captures_ = borrow_mailbox();
}

Card::Current::Current(const Card& card) { driver().push_context(card.context_); }

Card::Current::~Current() {  // NOLINT(bugprone-exception-escape): the driver has started
  Context popped = nullptr;
  driver().pop_context.unchecked(&popped);
}

Function Card::load(const Digest& key, const std::function<std::string()>& ptx,
                    int64_t shared_bytes) {
  {
    const std::scoped_lock lock(mutex_);
    if (const auto known = functions_.find(key); known != functions_.end()) return known->second;
  }
  const std::string text = ptx();
  const Current current(*this);
  const DespiteCaptures allowed;
  std::array<char, 2048> log{};
  std::array options{api::jit_error_log, api::jit_error_log_bytes};
  // NOLINTNEXTLINE(performance-no-int-to-ptr): that is how the driver takes a number
  std::array<void*, 2> values{log.data(), reinterpret_cast<void*>(log.size() - 1)};
  Module module = nullptr;
  const Result loaded = driver().load_module.unchecked(&module, text.c_str(), options.size(),
                                                       options.data(), values.data());
  if (loaded != 0 && loaded != api::out_of_memory && log[0] != '\0') {
    fail(ErrorKind::Internal, "internal error: the driver refused a kernel: {}", log.data());
  }
  check(loaded, driver().load_module.symbol);
  Function function = nullptr;
  driver().find_function(&function, module, codegen::kernel_symbol);
  driver().set_function_attribute(function, api::function_dynamic_shared_bytes,
                                  static_cast<int>(shared_bytes));
  const std::scoped_lock lock(mutex_);
  return functions_.emplace(key, function).first->second;
}

Stream Card::twin_of(Stream stream) {
  const std::scoped_lock lock(mutex_);
  Stream& twin = twins_[stream];
  if (twin == nullptr) driver().create_stream(&twin, api::stream_without_blocking);
  return twin;
}

Mailbox* Card::borrow_mailbox() {
  const std::scoped_lock lock(mutex_);
  if (free_mailboxes_.empty()) {
    const Current current(*this);
    const DespiteCaptures allowed;
    // With unified addressing, which every supported system has, the card uses the same address.
    void* memory = nullptr;
    driver().allocate_host(&memory, mailboxes_at_a_time * sizeof(Mailbox),
                           api::host_portable_and_mapped);
    for (size_t i = 0; i < mailboxes_at_a_time; ++i)
      free_mailboxes_.push_back(new (static_cast<Mailbox*>(memory) + i) Mailbox{});
  }
  Mailbox* mailbox = free_mailboxes_.back();
  free_mailboxes_.pop_back();
  return mailbox;
}

void Card::give_back(Mailbox* mailbox) {
  const std::scoped_lock lock(mutex_);
  free_mailboxes_.push_back(mailbox);
}

}  // namespace vitrify::cuda

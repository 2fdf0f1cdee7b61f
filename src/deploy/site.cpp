#include "deploy/site.h"

#include <charconv>

#include "compiler/program_cache.h"
#include "cpu/device/device.h"
#include "cuda/device/memory.h"

namespace vitrify::deploy {
namespace {

class Processor final : public Site {
 public:
  std::optional<int> ordinal() const override { return std::nullopt; }

  Compiled compile(const Graph& graph, const CompileOptions& options) const override {
    return recall_or_compile(graph, cpu::host_target(), options);
  }
  std::unique_ptr<runtime::Device> open(const CallOptions& options, uint64_t /*weights*/) override {
    require(options.stream == nullptr, "a stream was given, but the program is on the CPU");
    return std::make_unique<cpu::Device>(options.threads, options.times);
  }
  std::unique_ptr<runtime::Device> open_for_upkeep(int threads) override {
    return std::make_unique<cpu::Device>(threads);
  }
  bool is_on_card(const void* /*address*/) const override { return false; }
};

class Gpu final : public Site {
 public:
  explicit Gpu(int ordinal) : card_(cuda::Card::open(ordinal)), pool_(card_) {}

  std::optional<int> ordinal() const override { return card_.target().ordinal; }

  /// A program gives float32's answers on either target, unless it was allowed to round further.
  Compiled compile(const Graph& graph, const CompileOptions& options) const override {
    cuda::Target target = card_.target();
    target.tf32_matmul = target.tf32_convolution = options.allow_bfloat16;
    return vitrify::compile(graph, target, options);
  }

  std::unique_ptr<runtime::Device> open(const CallOptions& options, uint64_t weights) override {
    auto* stream = static_cast<cuda::Stream>(options.stream);
    return std::make_unique<cuda::Device>(
        card(), stream, [this, stream](size_t bytes) { return pool_.allocate(bytes, stream); },
        cuda::Device::Options{.replays = &replays_, .weights = weights, .times = options.times});
  }

  std::unique_ptr<runtime::Device> open_for_upkeep(int /*threads*/) override {
    return std::make_unique<cuda::Device>(card(), nullptr,
                                          std::bind_front(cuda::allocate_lasting, std::ref(card_)),
                                          cuda::Device::Options{});
  }

  bool is_on_card(const void* address) const override {
    const std::optional<int> holder = cuda::card_holding(address);
    require(!holder || holder == ordinal(), "a tensor is on cuda:{}, and the program on {}",
            holder.value_or(0), name());
    return holder.has_value();
  }

 private:
  /// Throws in a forked child.
  cuda::Card& card() const { return cuda::Card::open(ordinal().value()); }

  cuda::Card& card_;
  cuda::Pool pool_;
  cuda::Replays replays_;
};

}  // namespace

std::shared_ptr<Site> Site::named(std::string_view device) {
  if (device == "cpu") return std::make_shared<Processor>();
  constexpr std::string_view prefix = "cuda:";
  int ordinal = 0;
  const char* end = device.data() + device.size();
  const auto is_numbered = [&] {
    const auto [stop, error] = std::from_chars(device.data() + prefix.size(), end, ordinal);
    return error == std::errc() && stop == end && ordinal >= 0;
  };
  require(device == "cuda" || (device.starts_with(prefix) && is_numbered()),
          "there is no device '{}'; choose cpu, cuda, or a GPU such as cuda:1", device);
  return std::make_shared<Gpu>(ordinal);
}

std::string Site::name() const { return ordinal() ? fmt::format("cuda:{}", *ordinal()) : "cpu"; }

file::Array Site::allocate(DType dtype, const Integers& shape) {
  return as_array(open_for_upkeep(1)->allocate(file::count_bytes(dtype, shape)), dtype, shape);
}

file::Array as_array(const std::shared_ptr<runtime::Memory>& memory, DType dtype,
                     const Integers& shape) {
  const auto bytes = static_cast<size_t>(file::count_bytes(dtype, shape));
  return {dtype, shape, file::Bytes(memory, {memory->data(), bytes})};
}

}  // namespace vitrify::deploy

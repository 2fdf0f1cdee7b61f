#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <vector>

namespace ptx {

// One block's mbarriers, and the order that they give to the copy engine's writes and to the reads
// of what it wrote.
//
// Each warp has a vector clock. A line that the engine wrote may be read by a warp that has waited
// for the phase which the copy ended. It may be written again by one that has heard of every read.
class Mbarriers {
 public:
  static constexpr unsigned line_bytes = 128;

  void start_block(uint32_t shared_bytes);
  // A barrier of the whole block.
  void synchronize();

  void create(uint32_t address, uint32_t arrivals, unsigned thread);
  void arrive(uint32_t address, uint32_t announced, unsigned thread);
  // False if the warp must wait.
  bool try_wait(uint32_t address, uint32_t parity, unsigned thread);

  void fill(uint32_t to, uint32_t bytes, uint32_t mbarrier, unsigned thread);
  bool is_filled(uint64_t address) const {
    return address / line_bytes < lines_.size() && lines_[address / line_bytes].source != nullptr;
  }
  void read(uint64_t address, unsigned thread);
  // Fails if a copy might outlast the block.
  void end_block() const;

 private:
  static constexpr unsigned most_warps = 16;
  using Clock = std::array<uint32_t, most_warps>;

  struct Mbarrier {
    uint32_t arrivals, missing;
    int64_t bytes = 0;
    uint32_t phase = 0;
    Clock created{}, gathered{}, ended{};
    Clock seen{};  // By warp, the phases that it knows to have ended.
  };
  struct Line {
    const Mbarrier* source = nullptr;
    uint32_t phase = 0;
    Clock reads{};
  };

  Mbarrier& find(uint32_t address, unsigned thread);
  static void advance(Mbarrier& mbarrier);
  static void join(Clock& to, const Clock& from);
  static unsigned warp_of(unsigned thread);

  uint32_t shared_bytes_ = 0;
  std::array<Clock, most_warps> clocks_{};
  std::map<uint32_t, Mbarrier> all_;
  std::vector<Line> lines_;
};

}  // namespace ptx

#include "cpu/schedule/merging.h"

#include <algorithm>

namespace vitrify::cpu {

bool move_into(fusion::Slots& whole, const fusion::Slots& step, Computation& kernel) {
  bool is_aligned = true;
  kernel.for_each_access([&](Access& access) {
    const int buffer = step.buffers[access.slot];
    const int64_t origin = step.origins[access.slot];
    access.slot =
        static_cast<int>(std::ranges::find(whole.buffers, buffer) - whole.buffers.begin());
    if (access.slot == std::ssize(whole.buffers)) {
      whole.buffers.push_back(buffer);
      whole.origins.push_back(origin);
    }
    const int64_t shift = origin - whole.origins[access.slot];
    is_aligned = is_aligned && shift % size_in_bytes(access.dtype) == 0;
    access.offset += shift / size_in_bytes(access.dtype);
  });
  whole.values.insert(whole.values.end(), step.values.begin(), step.values.end());
  whole.work.insert(whole.work.end(), step.work.begin(), step.work.end());
  return is_aligned;
}

void forget_remarks(std::vector<fusion::Remark>& remarks, const fusion::Slots& step) {
  std::erase_if(remarks, [&](const fusion::Remark& remark) {
    return std::ranges::count(step.values, remark.value) > 0;
  });
}

}  // namespace vitrify::cpu

#include "cpu/device/cores.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace vitrify::cpu {
namespace {

namespace fs = std::filesystem;

/// Linux can be built for 8,192 processors, and one `cpu_set_t` holds 1,024.
constexpr size_t affinity_sets = 8;

std::vector<std::string> split(std::istream&& text, char separator) {
  std::vector<std::string> parts;
  for (std::string part; std::getline(text, part, separator);) parts.push_back(part);
  return parts;
}

bool lists_cpu(const std::string& names) {
  return std::ranges::count(split(std::istringstream(names), ','), "cpu") > 0;
}

/// The process's group in the unified hierarchy, or in the older one that has the CPU controller.
std::optional<fs::path> own_group(const fs::path& root, bool is_unified) {
  for (const std::string& line : split(std::ifstream(root / "proc/self/cgroup"), '\n')) {
    // number:controllers:path
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (is_unified ? controllers.empty() : lists_cpu(controllers)) return line.substr(second + 1);
  }
  return std::nullopt;
}

/// Rounded down, since a thread more would use the quota up early and stall them all.
int quota_of(const fs::path& group, bool is_unified) {
  int64_t quota = 0;
  int64_t period = 0;
  if (is_unified) {
    std::ifstream(group / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return INT_MAX;
  return static_cast<int>(std::clamp<int64_t>(quota / period, 1, INT_MAX));
}

}  // namespace

int online_cores() { return static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)); }

int allowed_cores() {
  std::array<cpu_set_t, affinity_sets> cores{};
  if (sched_getaffinity(0, sizeof cores, cores.data()) != 0) return 1;
  return CPU_COUNT_S(sizeof cores, cores.data());
}

std::optional<int> read_cpu_quota(const fs::path& root) {
  int cores = INT_MAX;
  for (const std::string& line : split(std::ifstream(root / "proc/self/mountinfo"), '\n')) {
    // id parent device top mount-point ... - type source options
    const std::vector<std::string> fields = split(std::istringstream(line), ' ');
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    const bool is_unified = type == "cgroup2";
    if (!is_unified && (type != "cgroup" || !lists_cpu(fields.back()))) continue;
    const std::optional<fs::path> group = own_group(root, is_unified);
    if (!group) continue;

    // A container's mount shows only a part of the hierarchy, which starts at `top`.
    const fs::path below_top = group->lexically_relative(fields[3]);
    if (below_top.empty() || *below_top.begin() == "..") continue;
    fs::path folder = root / fs::path(fields[4]).relative_path();
    cores = std::min(cores, quota_of(folder, is_unified));
    for (const fs::path& name : below_top) {
      cores = std::min(cores, quota_of(folder /= name, is_unified));
    }
  }
  return cores < INT_MAX ? std::optional(cores) : std::nullopt;
}

}  // namespace vitrify::cpu

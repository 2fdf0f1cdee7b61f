#pragma once

#include <filesystem>
#include <optional>

/// How much of the machine the system lets this process use.
namespace vitrify::runtime {

/// How many logical processors the calling thread's affinity allows.
int allowed_cores();

/// The tightest quota of this process's control groups and their ancestors, in whole cores and at
/// least one. `root` is where `proc/` and the groups' mounts are sought.
std::optional<int> read_cpu_quota(const std::filesystem::path& root);

/// `allowed_cores`, within the quota that the process had when this was first called.
int usable_cores();

}  // namespace vitrify::runtime

#pragma once

#include <filesystem>
#include <optional>

/// How much of the machine the system lets this process use.
namespace vitrify::cpu {

/// How many logical processors the machine has.
int online_cores();

/// How many of them the calling thread's affinity allows.
int allowed_cores();

/// The tightest quota of this process's control groups and their ancestors, in whole cores and at
/// least one. `root` is where `proc/` and the groups' mounts are sought.
std::optional<int> read_cpu_quota(const std::filesystem::path& root);

}  // namespace vitrify::cpu

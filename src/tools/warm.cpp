#include "base/disk_cache.h"
#include "base/error.h"
#include "commands.h"
#include "deploy/model.h"
#include "text.h"

namespace vitrify::run {
namespace {

/// The model's code leaves the process with it, so the next load can find it only on disk.
CompileReport load_and_drop(const std::string& path, const WarmCommand& command) {
  const int threads = command.threads;
  const deploy::Model model(deploy::open(path), threads, command.device);
  CompileReport total;
  for (size_t entry = 0; entry < model.entries().size(); ++entry) {
    total.kernels += model.report({entry, threads}).kernels;
    total.kernels_compiled += model.report({entry, threads}).kernels_compiled;
  }
  return total;
}

std::string usable_cache() {
  const auto location = disk_cache::location();
  if (!location) fail(ErrorKind::System, "there is no cache: set VITRIFY_CACHE_DIR or HOME");
  if (disk_cache::capacity() == 0) fail(ErrorKind::System, "VITRIFY_CACHE_MB is 0");
  if (!location->second) {
    fail(ErrorKind::System,
         "the cache {} cannot be used: it must be a folder that belongs to this user, and that no "
         "other can write to",
         location->first);
  }
  return location->first;
}

}  // namespace

void execute(const WarmCommand& command) {
  const std::string cache = usable_cache();
  for (const std::string& path : command.programs) {
    const CompileReport report = load_and_drop(path, command);
    // Elsewhere a cache that cannot be written only costs time, and says nothing.
    if (report.kernels_compiled > 0 && load_and_drop(path, command).kernels_compiled > 0) {
      fail(ErrorKind::System,
           "the cache {} did not keep the code of {}: is the disk full or read-only, or "
           "VITRIFY_CACHE_MB too small?",
           cache, path);
    }
    fmt::print("{}: {} for {} in {}, {} of them new\n", path,
               describe_count(report.kernels, "kernel"),
               command.device == "cpu" ? cpu::host_target().isa.name : command.device, cache,
               report.kernels_compiled);
  }
}

}  // namespace vitrify::run

#include "cpu/host.h"

#include <fmt/core.h>
#include <llvm-c/Core.h>
#include <llvm-c/TargetMachine.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>
#include <memory>

#include "base/fork.h"

namespace vitrify::cpu::host {

#if defined(__x86_64__)

bool has_feature(std::string_view name) {
  // Linux's ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA, which older headers lack.
  constexpr int request_permission = 0x1023;
  constexpr int tile_data = 18;
  const ForkGuard guard;  // A static variable is initialised under a lock.
  static const std::string features = [] {
    const std::unique_ptr<char, void (*)(char*)> list(LLVMGetHostCPUFeatures(), LLVMDisposeMessage);
    return fmt::format("{},", list.get());
  }();
  if (features.find(fmt::format("+{},", name)) == std::string::npos) return false;
  return name != "amx-tile" || syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}

Vendor vendor() { return __builtin_cpu_is("intel") ? Vendor::Intel : Vendor::Other; }

std::optional<int64_t> cache_bytes(int level) {
  const int64_t size = sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : _SC_LEVEL2_CACHE_SIZE);
  return size > 0 ? std::optional(size) : std::nullopt;
}

#else

// On Arm, LLVM knows none of these features, and the C library no cache's size.

bool has_feature(std::string_view name) {
  // Linux's HWCAP2_I8MM and HWCAP2_BF16, which older headers lack.
  constexpr unsigned long i8mm = 1UL << 13;
  constexpr unsigned long bf16 = 1UL << 14;
  if (name == "dotprod") return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  if (name == "i8mm") return (getauxval(AT_HWCAP2) & i8mm) != 0;
  return name == "bf16" && (getauxval(AT_HWCAP2) & bf16) != 0;
}

Vendor vendor() { return Vendor::Other; }

std::optional<int64_t> cache_bytes(int level) {
  return listed_cache_bytes("/sys/devices/system/cpu/cpu0/cache", level);
}

#endif

std::optional<int64_t> listed_cache_bytes(const std::filesystem::path& folder, int level) {
  for (int index = 0;; ++index) {
    const std::filesystem::path cache = folder / fmt::format("index{}", index);
    int own_level = 0;
    std::string type;
    int64_t kibibytes = 0;
    if (!(std::ifstream(cache / "level") >> own_level)) return std::nullopt;
    std::ifstream(cache / "type") >> type;
    std::ifstream(cache / "size") >> kibibytes;
    if (own_level == level && type != "Instruction" && kibibytes > 0) return kibibytes << 10;
  }
}

}  // namespace vitrify::cpu::host

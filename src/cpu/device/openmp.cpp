#include "cpu/device/openmp.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>

#include <fstream>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "base/fork.h"

namespace vitrify::cpu {
namespace {

/// Searches a library and those that it depends on.
std::optional<OpenMp> openmp_in(void* library) {
  const auto find = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
  };
  OpenMp openmp{};
  find(openmp.pause, "omp_pause_resource_all");
  const bool is_whole =
      find(openmp.parallel, "GOMP_parallel") && find(openmp.thread_number, "omp_get_thread_num") &&
      find(openmp.team_size, "omp_get_max_threads") &&
      find(openmp.processors, "omp_get_num_procs") && find(openmp.binding, "omp_get_proc_bind");
  return is_whole ? std::optional(openmp) : std::nullopt;
}

std::vector<std::string> loaded_libraries() {
  std::vector<std::string> paths;
  const auto note = [](dl_phdr_info* library, size_t, void* list) {
    static_cast<std::vector<std::string>*>(list)->emplace_back(library->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(note, &paths);
  return paths;
}

/// How many libraries this process has ever loaded.
uint64_t count_of_loads() {
  uint64_t count = 0;
  const auto note = [](dl_phdr_info* library, size_t, void* result) {
    *static_cast<uint64_t*>(result) = library->dlpi_adds;
    return 1;
  };
  dl_iterate_phdr(note, &count);
  return count;
}

/// A process may hold several runtimes. The search goes as the dynamic linker's did for PyTorch:
/// the global emitter, and then PyTorch's own dependencies. Without PyTorch, any runtime will do.
std::optional<OpenMp> search_for_openmp() {
  if (const std::optional<OpenMp> global = openmp_in(RTLD_DEFAULT)) return global;
  const std::vector<std::string> paths = loaded_libraries();
  for (const std::string_view stem : {"libtorch_cpu", "libgomp", "libiomp5", "libomp"}) {
    for (const std::string& path : paths) {
      if (!std::string_view(path).substr(path.rfind('/') + 1).starts_with(stem)) continue;
      void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
      if (library == nullptr) continue;
      // The handle of the one found stays open, so that it cannot be unloaded.
      if (const std::optional<OpenMp> found = openmp_in(library)) return found;
      dlclose(library);
    }
  }
  return std::nullopt;
}

/// Whether this process is a copy of its parent, by the kernel's flag `PF_FORKNOEXEC`.
bool was_forked() {
  constexpr unsigned forked_without_exec = 0x40;
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  // The flags are the seventh field after the name, which may itself hold spaces.
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string skipped;
  for (int field = 0; field < 6; ++field) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & forked_without_exec) != 0;
}

/// GNU's runtime keeps a team for each thread that has called it. In a child it would wait for that
/// team for ever. Of a fork that came before this library was loaded, nothing more is known.
bool may_have_lost_team = was_forked();
thread_local bool forks_with_team = false;

/// Ends the forking thread's team, which its next region starts anew. That saves the child's own
/// calls of PyTorch too, which would otherwise hang on a team that Vitrify may have started.
void before_fork() {
  constexpr int keep_state = 1;  // omp_pause_soft
  const std::optional<OpenMp> openmp = current_openmp();
  forks_with_team = openmp && (openmp->pause == nullptr || openmp->pause(keep_state) != 0);
}

[[maybe_unused]] const int watching_for_forks =
    pthread_atfork(before_fork, nullptr, [] { may_have_lost_team |= forks_with_team; });

}  // namespace

void OpenMp::run(int threads, const std::function<void(int thread)>& work) const {
  auto body = [&] { work(thread_number()); };
  parallel([](void* data) { (*static_cast<decltype(body)*>(data))(); }, &body, threads, 0);
}

std::optional<OpenMp> current_openmp() {
  if (may_have_lost_team) return std::nullopt;
  const ForkGuard guard;  // For the dynamic linker's lock.
  thread_local uint64_t searched_at = 0;
  thread_local std::optional<OpenMp> found;
  // Any library that has been loaded since may be PyTorch.
  if (const uint64_t loads = count_of_loads(); loads != searched_at) {
    found = search_for_openmp();
    searched_at = loads;
  }
  return found;
}

}  // namespace vitrify::cpu

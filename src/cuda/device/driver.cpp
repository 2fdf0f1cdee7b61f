#include "cuda/device/driver.h"

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <new>

#include "base/error.h"
#include "base/fork.h"
#include "cuda/arch.h"

namespace vitrify::cuda {
namespace {

Driver functions;
BriefMutex starting;
/// The process that started the driver.
std::atomic<pid_t> owner = 0;

template <typename... Parameters>
void find(void* library, DriverFunction<Parameters...>& function) {
  function.unchecked = reinterpret_cast<Result (*)(Parameters...)>(dlsym(library, function.symbol));
  if (function.unchecked == nullptr) {
    fail(ErrorKind::Device, "the NVIDIA driver lacks {}; install a newer one", function.symbol);
  }
}

void start() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    fail(ErrorKind::Device,
         "no NVIDIA driver was found (libcuda.so.1); install one, or start the container with "
         "--gpus");
  }
  find(library, functions.version);
  int version = 0;
  functions.version.unchecked(&version);
  if (version < least_driver) {
    fail(
        ErrorKind::Device,
        "the NVIDIA driver is for CUDA {}.{}, and Vitrify needs {}.0 or later; install a newer one",
        version / 1000, version % 1000 / 10, least_driver / 1000);
  }
#define VITRIFY_FIND(member, ...) find(library, functions.member);
  VITRIFY_DRIVER_FUNCTIONS(VITRIFY_FIND)
#undef VITRIFY_FIND
  if (version >= least_driver_to_start_early) find(library, functions.add_edges);
  const Result started = functions.init.unchecked(0);
  if (started == api::no_device) {
    fail(ErrorKind::Device, "the NVIDIA driver finds no GPU; check CUDA_VISIBLE_DEVICES");
  }
  check(started, functions.init.symbol);
}

}  // namespace

void check(Result result, const char* symbol) {
  if (result == 0) return;
  if (result == api::out_of_memory) throw std::bad_alloc();
  const char* name = nullptr;
  const char* text = nullptr;
  functions.error_name.unchecked(result, &name);
  functions.error_text.unchecked(result, &text);
  fail(ErrorKind::Device, "CUDA failed in {} with {}: {}", symbol,
       name ? name : std::to_string(result), text ? text : "an unknown error");
}

const Driver& driver() {
  if (owner == 0) {
    const std::scoped_lock lock(starting);
    if (owner == 0) start();
    owner = getpid();
  }
  return functions;
}

bool is_driver_started() { return owner == getpid(); }

int driver_version() {
  int version = 0;
  driver().version(&version);
  return version;
}

}  // namespace vitrify::cuda

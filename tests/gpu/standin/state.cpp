#include "state.h"

#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>

namespace standin {
namespace {

constexpr uint64_t gigabyte = uint64_t{1} << 30;
constexpr Card cards[] = {
    {"h100", "Stand-in H100", 9, 0, 132, 2048, 227 * 1024, 80 * gigabyte, 1980, 2619, 5120},
    {"a100", "Stand-in A100", 8, 0, 108, 2048, 163 * 1024, 80 * gigabyte, 1410, 1593, 5120},
    {"l40", "Stand-in L40", 8, 9, 142, 1536, 99 * 1024, 48 * gigabyte, 2490, 9001, 384},
    {"rtx5090", "Stand-in RTX 5090", 12, 0, 170, 1536, 99 * 1024, 32 * gigabyte, 2407, 14001, 512},
    {"t4", "Stand-in T4", 7, 5, 40, 1024, 64 * 1024, 16 * gigabyte, 1590, 5001, 256},
};

struct Description {
  int status;
  const char* name;
  const char* text;
};
constexpr Description descriptions[] = {
    {success, "CUDA_SUCCESS", "no error"},
    {invalid_value, "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
    {out_of_memory, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {not_initialized, "CUDA_ERROR_NOT_INITIALIZED", "initialization error"},
    {no_device, "CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"},
    {invalid_device, "CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"},
    {invalid_context, "CUDA_ERROR_INVALID_CONTEXT", "invalid device context"},
    {no_binary, "CUDA_ERROR_NO_BINARY_FOR_GPU", "no kernel image is available for the device"},
    {invalid_ptx, "CUDA_ERROR_INVALID_PTX", "a PTX JIT compilation failed"},
    {unsupported_ptx_version, "CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "unsupported toolchain"},
    {invalid_handle, "CUDA_ERROR_INVALID_HANDLE", "invalid resource handle"},
    {illegal_state, "CUDA_ERROR_ILLEGAL_STATE", "not permitted in the present state"},
    {not_found, "CUDA_ERROR_NOT_FOUND", "named symbol not found"},
    {not_ready, "CUDA_ERROR_NOT_READY", "device not ready"},
    {illegal_address, "CUDA_ERROR_ILLEGAL_ADDRESS", "an illegal memory access was encountered"},
    {701, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES", "too many resources requested for launch"},
    {719, "CUDA_ERROR_LAUNCH_FAILED", "unspecified launch failure"},
    {not_supported, "CUDA_ERROR_NOT_SUPPORTED", "operation not supported"},
    {capture_unsupported, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
     "operation not permitted when stream is capturing"},
    {capture_invalidated, "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
     "operation failed due to a previous error during capture"},
    {capture_merge, "CUDA_ERROR_STREAM_CAPTURE_MERGE", "two captures would be merged"},
    {capture_unmatched, "CUDA_ERROR_STREAM_CAPTURE_UNMATCHED", "capture began in another stream"},
    {capture_unjoined, "CUDA_ERROR_STREAM_CAPTURE_UNJOINED", "capturing stream has unjoined work"},
    {capture_isolation, "CUDA_ERROR_STREAM_CAPTURE_ISOLATION", "dependency on uncaptured work"},
    {captured_event, "CUDA_ERROR_CAPTURED_EVENT", "event last recorded in a capturing stream"},
    {capture_wrong_thread, "CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD", "capture of another thread"},
    {999, "CUDA_ERROR_UNKNOWN", "unknown error"},
};

const Description* describe(int status) {
  for (const Description& description : descriptions) {
    if (description.status == status) return &description;
  }
  return nullptr;
}

// Plain data, since PyTorch makes calls while threads and the process are being torn down.
struct Thread {
  static constexpr int most_contexts = 64;
  int contexts[most_contexts];
  int depth;
  int uncounted;
  int last_status;
  Interface interface;
};
thread_local Thread thread;

}  // namespace

const char* status_name(int status) {
  const Description* description = describe(status);
  return description ? description->name : nullptr;
}

const char* status_text(int status) {
  const Description* description = describe(status);
  if (!description) return nullptr;
  if (status == success || status != state().last_status) return description->text;
  static auto* texts = new std::set<std::string>;
  return texts->insert(description->text + (" (" + state().last_fault + ")")).first->c_str();
}

// NOLINTNEXTLINE(bugprone-std-exception-baseclass): handlers of faults must not catch it
void refuse(Status status, std::string reason) { throw Refusal{status, std::move(reason)}; }

const Card& card() {
  static const Card* const chosen = [] {
    const char* key = std::getenv("STANDIN_CARD");
    for (const Card& candidate : cards) {
      if (!key || std::strcmp(key, candidate.key) == 0) return &candidate;
    }
    std::fprintf(stderr, "STANDIN_CARD must be a100, l40, h100, rtx5090 or t4, not %s\n", key);
    std::abort();
  }();
  return *chosen;
}

int device_attribute(int attribute) {
  constexpr int reserved_shared_bytes = 1024;
  switch (attribute) {
    case 1: return 1024;  // Threads in a block.
    case 8: return default_shared_bytes;
    case 10: return 32;  // Lanes in a warp.
    case 13: return card().megahertz * 1000;
    case 36: return card().memory_megahertz * 1000;
    case 37: return card().memory_bus_bits;
    case 16: return card().multiprocessors;
    case 39: return card().threads_per_multiprocessor;
    case 75: return card().major;
    case 76: return card().minor;
    case 81: return static_cast<int>(card().most_shared_bytes) + reserved_shared_bytes;
    case 97: return static_cast<int>(card().most_shared_bytes);
    default: refuse(invalid_value, "attribute " + std::to_string(attribute) + " is not modelled");
  }
}

int driver_version() {
  const char* version = std::getenv("STANDIN_DRIVER");
  return version ? std::stoi(version) : newest_driver;
}

State& state() {
  static State* const instance = [] {
    pthread_atfork(nullptr, nullptr, [] { state().forked = state().initialized; });
    return new State;
  }();
  return *instance;
}

int& uncounted() { return thread.uncounted; }
int& last_runtime_status() { return thread.last_status; }
bool in_driver() { return thread.interface == Interface::driver; }
void count_wait() { state().counters.waits += thread.uncounted == 0; }

void check_device(int device) {
  if (!state().initialized) refuse(not_initialized, "cuInit has not been called");
  if (device < 0 || device >= device_count) refuse(invalid_device, "no such device");
}

void push_context(int device) {
  if (thread.depth == Thread::most_contexts) refuse(invalid_value, "contexts are never popped");
  thread.contexts[thread.depth++] = device;
}

int pop_context() {
  if (thread.depth == 0) refuse(invalid_context, "the thread has no context to pop");
  return thread.contexts[--thread.depth];
}

void set_context(int device) {
  if (thread.depth > 0) pop_context();
  push_context(device);
  state().devices[device].active = true;
}

int top_context() { return thread.depth > 0 ? thread.contexts[thread.depth - 1] : -1; }

int use_device() {
  if (thread.depth == 0) {
    if (in_driver()) refuse(invalid_context, "the thread has no current context");
    set_context(0);
  }
  const int device = top_context();
  if (thread.uncounted == 0) {
    ++state().counters.calls[device];
    state().counters.driver_calls[device] += in_driver();
  }
  return device;
}

void check_health(int device) {
  const std::string& fault = state().devices[device].fault;
  if (!fault.empty()) refuse(illegal_address, fault);
}

int run_call(const char* symbol, Interface interface, void (*body)(const void*),
             const void* context) {
  // Recursive, because work that a wait runs can call back into Python.
  static auto* mutex = new std::recursive_mutex;
  State& shared = state();
  if (shared.forked && interface != Interface::control) return not_initialized;
  std::unique_lock lock(*mutex, std::defer_lock);
  if (!shared.forked) lock.lock();
  const Interface outer = thread.interface;
  thread.interface = interface;
  shared.initialized |= interface == Interface::runtime;
  int status = success;
  try {
    const auto injection = shared.injections.find(std::string_view(symbol));
    if (injection != shared.injections.end()) {
      if (injection->second.calls_left == 0) {
        refuse(static_cast<Status>(injection->second.status), "injected failure");
      }
      --injection->second.calls_left;
    }
    body(context);
  } catch (const Refusal& refusal) {
    status = refusal.status;
    if (status != not_ready) {
      shared.last_status = status;
      shared.last_fault = symbol + (": " + refusal.reason);
    }
  } catch (const std::bad_alloc&) {
    status = out_of_memory;
  }
  thread.interface = outer;
  if (interface == Interface::runtime && status != success && status != not_ready) {
    thread.last_status = status;
  }
  return status;
}

}  // namespace standin

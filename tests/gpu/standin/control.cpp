// What standin_control.py and eager_on_host.py call.
#include <algorithm>
#include <cstdio>

#include "memory.h"

using namespace standin;

namespace {

template <class Body>
int control(const char* symbol, const Body& body) {
  return call(symbol, Interface::control, body);
}

}  // namespace

STANDIN_EXPORT int standin_counters(Counters* counters) {
  return control(__func__, [&] { *counters = state().counters; });
}

STANDIN_EXPORT int standin_surveyed(const void* function, Counters* counters) {
  return control(__func__, [&] {
    if (!state().surveyed.contains(function)) refuse(invalid_value, "it has not been surveyed");
    counters->kernels = state().surveyed[function];
  });
}

STANDIN_EXPORT int standin_reset_counters() {
  return control(__func__, [] {
    state().counters = {};
    state().launches.clear();
    state().surveyed.clear();
  });
}

STANDIN_EXPORT int standin_launches(LaunchRecord* records, size_t* count) {
  return control(__func__, [&] {
    *count = std::min(*count, state().launches.size());
    std::copy(state().launches.end() - *count, state().launches.end(), records);
  });
}

STANDIN_EXPORT int standin_pending(int device, Stream* stream, size_t* count) {
  return control(__func__, [&] { *count = find_stream(stream, device).queue.size(); });
}

STANDIN_EXPORT int standin_last_fault(char* text, size_t size) {
  return control(__func__, [&] { std::snprintf(text, size, "%s", state().last_fault.c_str()); });
}

// Runs all queued work, and leaves any fault for the next call on its device to report.
STANDIN_EXPORT int standin_settle() {
  return control(__func__, [] {
    for (int device = 0; device < device_count; ++device) drain_device(device);
  });
}

STANDIN_EXPORT int standin_clear_fault() {
  return control(__func__, [] {
    for (int device = 0; device < device_count; ++device) {
      if (!state().devices[device].fault.empty()) drain_device(device);
      state().devices[device].fault.clear();
    }
    state().last_fault.clear();
    last_runtime_status() = state().last_status = success;
  });
}

// A status of zero ends the injection.
STANDIN_EXPORT int standin_inject(const char* symbol, int status, uint64_t after) {
  return control(__func__, [&] {
    state().injections.erase(symbol);
    if (status != success) state().injections[symbol] = {status, after};
  });
}

STANDIN_EXPORT int standin_configure(uint64_t memory_limit, uint64_t sampled_blocks,
                                     bool skips_kernels, bool checks_unwritten, bool counts_traffic,
                                     bool surveys) {
  return control(__func__, [&] {
    state().memory_limit = memory_limit;
    state().skips_kernels = skips_kernels;
    state().surveys = surveys;
    state().options = {sampled_blocks, checks_unwritten && sampled_blocks == 0, checks_unwritten,
                       counts_traffic};
  });
}

// Finds the bytes at a device address, and their flags. The first `defined` count as written.
STANDIN_EXPORT int standin_locate(uint64_t address, uint64_t defined, uint8_t** bytes,
                                  uint8_t** flags) {
  return control(__func__, [&] {
    ptx::Region& region = find_range(address, defined)->region;
    region.define(address - region.address, defined);
    *bytes = region.host + (address - region.address);
    *flags = region.flags + (address - region.address);
  });
}

STANDIN_EXPORT int standin_mark() {
  return control(__func__, [] { forget_stores(); });
}

STANDIN_EXPORT int standin_uncounted(int change) {
  uncounted() += change;
  return success;
}

// Runs a stream's work, unless the stream is capturing.
STANDIN_EXPORT int standin_catch_up(int device, Stream* handle, bool* capturing) {
  return control(__func__, [&] {
    Stream& stream = find_stream(handle, device);
    *capturing = stream.capture != nullptr;
    if (!*capturing) drain(stream);
    check_health(device);
  });
}

// The function returns whether it succeeded.
STANDIN_EXPORT int standin_enqueue(int device, Stream* handle, bool (*function)()) {
  return control(__func__, [&] {
    enqueue(find_stream(handle, device), [function] {
      if (!function()) ptx::fail("an eager operation failed in the replay of a graph");
    });
  });
}

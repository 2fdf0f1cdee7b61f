// CUDA's driver interface: what Vitrify calls, and the little that PyTorch does.
#include <algorithm>
#include <cstdio>

#include "memory.h"
#include "modules.h"

using namespace standin;

struct Pool {
  int device;
};

namespace {

template <class Body>
int driver(const char* symbol, const Body& body) {
  return call(symbol, Interface::driver, body);
}

int device_of(const Device* context) {
  for (int device = 0; device < device_count; ++device) {
    if (context == &state().devices[device] && context->active) return device;
  }
  refuse(invalid_context, "no such context");
}

void write_error_log(const std::string& text, unsigned count, const int* options, void** values) {
  constexpr int error_log = 5, error_log_size = 6;
  char* log = nullptr;
  size_t size = 0;
  for (unsigned i = 0; i < count; ++i) {
    if (options[i] == error_log) log = static_cast<char*>(values[i]);
    if (options[i] == error_log_size)
      size = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(values[i]));
  }
  if (log) std::snprintf(log, size, "%s", text.c_str());
}

}  // namespace

STANDIN_EXPORT int cuInit(unsigned flags) {
  return driver(__func__, [&] {
    if (flags != 0) refuse(invalid_value, "the flags must be zero");
    state().initialized = true;
  });
}

STANDIN_EXPORT int cuDriverGetVersion(int* version) {
  return call(__func__, Interface::control, [&] { *version = driver_version(); });
}

STANDIN_EXPORT int cuGetErrorName(int status, const char** name) {
  *name = status_name(status);
  return *name ? success : invalid_value;
}

STANDIN_EXPORT int cuGetErrorString(int status, const char** text) {
  call(__func__, Interface::control, [&] { *text = status_text(status); });
  return status_name(status) ? success : invalid_value;
}

STANDIN_EXPORT int cuDeviceGetCount(int* count) {
  return driver(__func__, [&] {
    check_device(0);
    *count = device_count;
  });
}

STANDIN_EXPORT int cuDeviceGet(int* device, int ordinal) {
  return driver(__func__, [&] {
    check_device(ordinal);
    *device = ordinal;
  });
}

STANDIN_EXPORT int cuDeviceGetName(char* name, int size, int device) {
  return driver(__func__, [&] {
    check_device(device);
    std::snprintf(name, size, "%s", card().name);
  });
}

STANDIN_EXPORT int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return driver(__func__, [&] {
    check_device(device);
    *value = device_attribute(attribute);
  });
}

STANDIN_EXPORT int cuDevicePrimaryCtxRetain(Device** context, int device) {
  return driver(__func__, [&] {
    check_device(device);
    *context = &state().devices[device];
    (*context)->active = true;
    ++state().counters.calls[device];
    ++state().counters.driver_calls[device];
  });
}

STANDIN_EXPORT int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return driver(__func__, [&] {
    check_device(device);
    *flags = 0;
    *active = state().devices[device].active;
  });
}

STANDIN_EXPORT int cuCtxGetCurrent(Device** context) {
  return driver(__func__,
                [&] { *context = top_context() < 0 ? nullptr : &state().devices[top_context()]; });
}

STANDIN_EXPORT int cuCtxSetCurrent(Device* context) {
  return driver(__func__, [&] {
    if (context) {
      set_context(device_of(context));
    } else if (top_context() >= 0) {
      pop_context();
    }
  });
}

STANDIN_EXPORT int cuCtxPushCurrent_v2(Device* context) {
  return driver(__func__, [&] { push_context(device_of(context)); });
}

STANDIN_EXPORT int cuCtxPopCurrent_v2(Device** context) {
  return driver(__func__, [&] {
    const int device = pop_context();
    if (context) *context = &state().devices[device];
  });
}

STANDIN_EXPORT int cuModuleLoadDataEx(Module** module, const char* text, unsigned count,
                                      const int* options, void** values) {
  return driver(__func__, [&] {
    try {
      *module = load_module(text);
    } catch (const Refusal& refusal) {
      write_error_log(refusal.reason, count, options, values);
      throw;
    }
  });
}

STANDIN_EXPORT int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  return driver(__func__, [&] { *function = find_function(module, name); });
}

STANDIN_EXPORT int cuFuncSetAttribute(Function* function, int attribute, int value) {
  return driver(__func__, [&] {
    constexpr int most_dynamic_shared_bytes = 8;
    if (attribute != most_dynamic_shared_bytes) refuse(invalid_value, "attribute is not modelled");
    allow_shared_bytes(function, value);
  });
}

STANDIN_EXPORT int cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y,
                                  unsigned grid_z, unsigned block_x, unsigned block_y,
                                  unsigned block_z, unsigned shared_bytes, Stream* stream,
                                  void** arguments, void** extra) {
  return driver(__func__, [&] {
    if (extra) refuse(not_supported, "packed arguments are not modelled");
    launch(function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream,
           arguments);
  });
}

STANDIN_EXPORT int cuMemHostAlloc(uint64_t* address, size_t bytes, unsigned) {
  return driver(__func__, [&] {
    check_health(use_device());
    *address = allocate(pinned, bytes);
  });
}

STANDIN_EXPORT int cuMemFreeHost(uint64_t address) {
  return driver(__func__, [&] {
    use_device();
    release(address);
  });
}

STANDIN_EXPORT int cuMemAlloc_v2(uint64_t* address, size_t bytes) {
  return driver(__func__, [&] {
    if (bytes == 0) refuse(invalid_value, "the size is zero");
    const int device = use_device();
    check_health(device);
    *address = allocate(device, bytes);
  });
}

STANDIN_EXPORT int cuMemFree_v2(uint64_t address) {
  return driver(__func__, [&] {
    use_device();
    release(address);
  });
}

STANDIN_EXPORT int cuMemPoolCreate(Pool** pool, const int* properties) {
  return driver(__func__, [&] {
    check_device(properties[3]);
    if (properties[0] != 1 || properties[2] != 1)
      refuse(invalid_value, "a pool is of a device's pinned memory");
    *pool = new Pool{properties[3]};
  });
}

STANDIN_EXPORT int cuMemPoolSetAttribute(Pool*, int attribute, const uint64_t*) {
  return driver(__func__, [&] {
    constexpr int release_threshold = 4;
    if (attribute != release_threshold) refuse(invalid_value, "the attribute is not modelled");
  });
}

STANDIN_EXPORT int cuMemPoolDestroy(Pool* pool) {
  return driver(__func__, [&] { delete pool; });
}

STANDIN_EXPORT int cuMemAllocFromPoolAsync(uint64_t* address, size_t bytes, Pool* pool,
                                           Stream* handle) {
  return driver(__func__, [&] {
    if (stream_for_work(handle).capture)
      refuse(not_supported, "allocations in a graph are not modelled");
    *address = allocate(pool->device, bytes);
  });
}

// No address is used twice, so whatever follows the free in the stream faults.
STANDIN_EXPORT int cuMemFreeAsync(uint64_t address, Stream* handle) {
  return driver(__func__, [&] { enqueue(stream_for_work(handle), [address] { drop(address); }); });
}

STANDIN_EXPORT int cuPointerGetAttributes(unsigned count, const int* attributes, int** answers,
                                          uint64_t address) {
  return driver(__func__, [&] {
    constexpr int memory_type = 2, ordinal = 9;
    const auto allocation = find_allocation(address);
    for (unsigned i = 0; i < count; ++i) {
      if (attributes[i] != memory_type && attributes[i] != ordinal)
        refuse(invalid_value, "the attribute is not modelled");
      const int type = !allocation ? 0 : allocation->device == pinned ? 1 : 2;
      *answers[i] = attributes[i] == memory_type ? type
                    : allocation                 ? std::max(allocation->device, 0)
                                                 : -2;
    }
  });
}

STANDIN_EXPORT int cuMemcpyAsync(uint64_t to, uint64_t from, size_t bytes, Stream* handle) {
  return driver(__func__, [&] {
    Stream& stream = stream_for_work(handle);
    for (const uint64_t side : {to, from}) {
      if (find_allocation(side)) check_reachable(stream, side, bytes);
    }
    copy(stream, to, from, bytes);
  });
}

STANDIN_EXPORT int cuStreamCreate(Stream** stream, unsigned) {
  return driver(__func__, [&] { *stream = create_stream(0); });
}

STANDIN_EXPORT int cuMemsetD8Async(uint64_t to, uint8_t value, size_t count, Stream* stream) {
  return driver(__func__, [&] { fill(stream_for_work(stream), to, value, 1, count); });
}

STANDIN_EXPORT int cuMemsetD32Async(uint64_t to, uint32_t value, size_t count, Stream* stream) {
  return driver(__func__, [&] { fill(stream_for_work(stream), to, value, 4, count); });
}

STANDIN_EXPORT int cuMemcpyDtoDAsync_v2(uint64_t to, uint64_t from, size_t bytes, Stream* handle) {
  return driver(__func__, [&] {
    Stream& stream = stream_for_work(handle);
    check_reachable(stream, to, bytes);
    check_reachable(stream, from, bytes);
    copy(stream, to, from, bytes);
  });
}

STANDIN_EXPORT int cuMemcpyDtoHAsync_v2(uint64_t to, uint64_t from, size_t bytes, Stream* handle) {
  return driver(__func__, [&] {
    Stream& stream = stream_for_work(handle);
    check_reachable(stream, from, bytes);
    const auto target = find_allocation(to);
    if (target && target->device != pinned) refuse(invalid_value, "the target is device memory");
    copy(stream, to, from, bytes);
  });
}

STANDIN_EXPORT int cuMemcpyHtoDAsync_v2(uint64_t to, uint64_t from, size_t bytes, Stream* handle) {
  return driver(__func__, [&] {
    Stream& stream = stream_for_work(handle);
    check_reachable(stream, to, bytes);
    const auto source = find_allocation(from);
    if (source && source->device != pinned) refuse(invalid_value, "the source is device memory");
    copy(stream, to, from, bytes);
  });
}

STANDIN_EXPORT int cuStreamSynchronize(Stream* stream) {
  return driver(__func__, [&] { synchronize(stream_for_query(stream)); });
}

STANDIN_EXPORT int cuStreamIsCapturing(Stream* stream, int* status) {
  return driver(__func__, [&] { *status = capture_status(stream_for_query(stream)); });
}

STANDIN_EXPORT int cuStreamWaitEvent(Stream* stream, Event* event, unsigned flags) {
  return driver(__func__, [&] {
    if (flags != 0) refuse(not_supported, "external events are not modelled");
    wait_for_event(stream_for_work(stream), event);
  });
}

STANDIN_EXPORT int cuEventCreate(Event** event, unsigned flags) {
  return driver(__func__, [&] { *event = create_event(flags); });
}

STANDIN_EXPORT int cuEventRecord(Event* event, Stream* stream) {
  return driver(__func__, [&] { record_event(event, stream_for_work(stream)); });
}

STANDIN_EXPORT int cuEventQuery(Event* event) {
  return driver(__func__, [&] { query_event(event); });
}

STANDIN_EXPORT int cuEventSynchronize(Event* event) {
  return driver(__func__, [&] { synchronize_event(event); });
}

STANDIN_EXPORT int cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  return driver(__func__, [&] { *milliseconds = elapsed_milliseconds(start, end); });
}

STANDIN_EXPORT int cuEventDestroy_v2(Event* event) {
  return driver(__func__, [&] { destroy_event(event); });
}

STANDIN_EXPORT int cuThreadExchangeStreamCaptureMode(int* mode) {
  return driver(__func__, [&] { exchange_capture_mode(mode); });
}

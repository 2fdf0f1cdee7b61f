// CUDA 13's runtime interface, as far as PyTorch needs it. Being preloaded, these hide libcudart's.
#include <dlfcn.h>

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <utility>

#include "memory.h"

using namespace standin;

namespace {

template <class Body>
int runtime(const char* symbol, const Body& body) {
  return call(symbol, Interface::runtime, body);
}

// cudaDeviceProp, with the fields that nothing reads as padding.
struct Properties {
  char name[256];
  uint8_t uuid[16], luid[16];
  uint64_t memory_bytes, shared_bytes;
  int registers, lanes;
  uint64_t pitch;
  int threads, most_threads[3], most_blocks[3];
  uint64_t constant_bytes;
  int major, minor;
  uint64_t texture_alignments[2];
  int multiprocessors, textures[50], unified_addressing, bus_width, cache_bytes, persisting_bytes;
  int threads_per_multiprocessor, features[4];
  uint64_t shared_bytes_per_multiprocessor;
  int registers_per_multiprocessor, more_features[9];
  uint64_t most_shared_bytes;
  uint8_t rest[328];
};
static_assert(sizeof(Properties) == 1008 && offsetof(Properties, multiprocessors) == 384 &&
              offsetof(Properties, threads_per_multiprocessor) == 604 &&
              offsetof(Properties, most_shared_bytes) == 672);

struct PointerAttributes {
  enum : int { unregistered, host, on_device } type;
  int device;
  uint64_t device_address, host_address;
};

using Executable = std::shared_ptr<const Graph>;

int unsupported_entry_point() { return not_supported; }

int refuse_kernel(const char* symbol) {
  return runtime(symbol, [] {
    refuse(no_binary, "PyTorch's own kernels cannot run on the stand-in; see eager_on_host.py");
  });
}

}  // namespace

STANDIN_EXPORT int cudaGetLastError() { return std::exchange(last_runtime_status(), success); }
STANDIN_EXPORT int cudaPeekAtLastError() { return last_runtime_status(); }

STANDIN_EXPORT const char* cudaGetErrorString(int status) {
  const char* text = nullptr;
  call(__func__, Interface::control, [&] { text = status_text(status); });
  return text ? text : "unrecognized error code";
}

// STANDIN_DRIVER does not reach PyTorch, which must still work for Vitrify to refuse the driver.
STANDIN_EXPORT int cudaDriverGetVersion(int* version) {
  *version = newest_driver;
  return success;
}

STANDIN_EXPORT int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                                    unsigned long long, int* found) {
  *function = dlsym(RTLD_DEFAULT, (name + std::string("_v2")).c_str());
  if (!*function) *function = dlsym(RTLD_DEFAULT, name);
  // PyTorch insists on finding many that it calls only for features that are not modelled.
  if (!*function) *function = reinterpret_cast<void*>(unsupported_entry_point);
  if (found) *found = 0;
  return success;
}

STANDIN_EXPORT int cudaGetDeviceCount(int* count) {
  return runtime(__func__, [&] { *count = device_count; });
}

STANDIN_EXPORT int cudaGetDevice(int* device) {
  *device = std::max(top_context(), 0);
  return success;
}

STANDIN_EXPORT int cudaSetDevice(int device) {
  return runtime(__func__, [&] {
    check_device(device);
    state().counters.calls[device] += !state().devices[device].active;
    set_context(device);
  });
}

STANDIN_EXPORT int cudaGetDeviceProperties(Properties* properties, int device) {
  return runtime(__func__, [&] {
    check_device(device);
    constexpr int registers = 65536;
    *properties = {.uuid = {static_cast<uint8_t>(device)},
                   .memory_bytes = card().memory_bytes,
                   .shared_bytes = default_shared_bytes,
                   .registers = registers,
                   .lanes = 32,
                   .threads = 1024,
                   .most_threads = {1024, 1024, 64},
                   .most_blocks = {0x7fffffff, 65535, 65535},
                   .major = card().major,
                   .minor = card().minor,
                   .multiprocessors = card().multiprocessors,
                   .unified_addressing = 1,
                   .cache_bytes = 40 << 20,
                   .threads_per_multiprocessor = card().threads_per_multiprocessor,
                   .shared_bytes_per_multiprocessor = card().most_shared_bytes + 1024,
                   .registers_per_multiprocessor = registers,
                   .most_shared_bytes = card().most_shared_bytes};
    std::snprintf(properties->name, sizeof properties->name, "%s", card().name);
  });
}

STANDIN_EXPORT int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  return runtime(__func__, [&] {
    check_device(device);
    *value = device_attribute(attribute);
  });
}

STANDIN_EXPORT int cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return success;
}

STANDIN_EXPORT int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return success;
}

STANDIN_EXPORT int cudaDeviceSynchronize() {
  return runtime(__func__, [] { synchronize_device(use_device()); });
}

STANDIN_EXPORT int cudaMemGetInfo(size_t* free, size_t* total) {
  return runtime(__func__, [&] {
    *free = free_bytes(use_device());
    *total = card().memory_bytes;
  });
}

STANDIN_EXPORT int cudaMalloc(uint64_t* address, size_t bytes) {
  return runtime(__func__, [&] { *address = allocate(use_device(), bytes); });
}

STANDIN_EXPORT int cudaFree(uint64_t address) {
  return runtime(__func__, [&] {
    // Freeing null is the customary way to get a context.
    if (address == 0) use_device();
    release(address);
  });
}

STANDIN_EXPORT int cudaHostAlloc(uint64_t* address, size_t bytes, unsigned) {
  return runtime(__func__, [&] { *address = allocate(pinned, bytes); });
}

STANDIN_EXPORT int cudaFreeHost(uint64_t address) {
  return runtime(__func__, [&] { release(address); });
}

STANDIN_EXPORT int cudaPointerGetAttributes(PointerAttributes* attributes, uint64_t address) {
  return runtime(__func__, [&] {
    const auto allocation = find_allocation(address);
    if (!allocation) {
      *attributes = {PointerAttributes::unregistered, -2, 0, address};
    } else if (allocation->device == pinned) {
      *attributes = {PointerAttributes::host, 0, address, address};
    } else {
      *attributes = {PointerAttributes::on_device, allocation->device, address, 0};
    }
  });
}

STANDIN_EXPORT int cudaMemcpyAsync(uint64_t to, uint64_t from, size_t bytes, int, Stream* stream) {
  return runtime(__func__, [&] { copy(stream_for_query(stream), to, from, bytes); });
}

STANDIN_EXPORT int cudaMemcpyPeerAsync(uint64_t to, int, uint64_t from, int, size_t bytes,
                                       Stream* stream) {
  return runtime(__func__, [&] { copy(stream_for_query(stream), to, from, bytes); });
}

STANDIN_EXPORT int cudaMemcpy(uint64_t to, uint64_t from, size_t bytes, int) {
  return runtime(__func__, [&] {
    Stream& stream = stream_for_query(nullptr);
    copy(stream, to, from, bytes);
    synchronize(stream);
  });
}

STANDIN_EXPORT int cudaMemsetAsync(uint64_t to, int value, size_t bytes, Stream* stream) {
  return runtime(__func__, [&] { fill(stream_for_work(stream), to, value, 1, bytes); });
}

STANDIN_EXPORT int cudaStreamCreateWithPriority(Stream** stream, unsigned, int priority) {
  return runtime(__func__, [&] { *stream = create_stream(priority); });
}

STANDIN_EXPORT int cudaStreamCreateWithFlags(Stream** stream, unsigned) {
  return runtime(__func__, [&] { *stream = create_stream(0); });
}

STANDIN_EXPORT int cudaStreamDestroy(Stream* stream) {
  return runtime(__func__, [&] { destroy_stream(stream); });
}

STANDIN_EXPORT int cudaStreamGetPriority(Stream* stream, int* priority) {
  return runtime(__func__, [&] { *priority = stream_for_query(stream).priority; });
}

STANDIN_EXPORT int cudaStreamSynchronize(Stream* stream) {
  return runtime(__func__, [&] { synchronize(stream_for_query(stream)); });
}

STANDIN_EXPORT int cudaStreamQuery(Stream* stream) {
  return runtime(__func__, [&] { query(stream_for_query(stream)); });
}

STANDIN_EXPORT int cudaStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  return runtime(__func__, [&] { wait_for_event(stream_for_query(stream), event); });
}

STANDIN_EXPORT int cudaEventCreateWithFlags(Event** event, unsigned flags) {
  return runtime(__func__, [&] { *event = create_event(flags); });
}

STANDIN_EXPORT int cudaEventRecord(Event* event, Stream* stream) {
  return runtime(__func__, [&] { record_event(event, stream_for_query(stream)); });
}

STANDIN_EXPORT int cudaEventRecordWithFlags(Event* event, Stream* stream, unsigned) {
  return runtime(__func__, [&] { record_event(event, stream_for_query(stream)); });
}

STANDIN_EXPORT int cudaEventQuery(Event* event) {
  return runtime(__func__, [&] { query_event(event); });
}

STANDIN_EXPORT int cudaEventSynchronize(Event* event) {
  return runtime(__func__, [&] { synchronize_event(event); });
}

STANDIN_EXPORT int cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  return runtime(__func__, [&] { *milliseconds = elapsed_milliseconds(start, end); });
}

STANDIN_EXPORT int cudaEventDestroy(Event* event) {
  return runtime(__func__, [&] { destroy_event(event); });
}

STANDIN_EXPORT int cudaThreadExchangeStreamCaptureMode(int* mode) {
  return runtime(__func__, [&] { exchange_capture_mode(mode); });
}

STANDIN_EXPORT int cudaStreamIsCapturing(Stream* stream, int* status) {
  return runtime(__func__, [&] { *status = capture_status(stream_for_query(stream)); });
}

STANDIN_EXPORT int cudaStreamGetCaptureInfo(Stream* handle, int* status, uint64_t* id,
                                            Graph** graph, void** dependencies, void** edges,
                                            size_t* count) {
  return runtime(__func__, [&] {
    const Stream& stream = stream_for_query(handle);
    *status = capture_status(stream);
    if (id && stream.capture) *id = stream.capture->id;
    if (graph && stream.capture) *graph = stream.capture->graph;
    if (dependencies) *dependencies = nullptr;
    if (edges) *edges = nullptr;
    if (count) *count = 0;
  });
}

STANDIN_EXPORT int cudaStreamBeginCapture(Stream* stream, CaptureMode mode) {
  return runtime(__func__, [&] { begin_capture(stream_for_query(stream), mode); });
}

STANDIN_EXPORT int cudaStreamEndCapture(Stream* stream, Graph** graph) {
  *graph = nullptr;
  return runtime(__func__, [&] { *graph = end_capture(stream_for_query(stream)); });
}

STANDIN_EXPORT int cudaGraphGetNodes(Graph* graph, void** nodes, size_t* count) {
  return runtime(__func__, [&] {
    if (nodes) refuse(not_supported, "the nodes of a graph are not modelled");
    *count = graph->size();
  });
}

STANDIN_EXPORT int cudaGraphInstantiateWithFlags(Executable** executable, Graph* graph, uint64_t) {
  return runtime(__func__, [&] { *executable = new Executable(std::make_shared<Graph>(*graph)); });
}

STANDIN_EXPORT int cudaGraphInstantiate(Executable** executable, Graph* graph, uint64_t flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

// The nodes run in the order in which they were captured.
STANDIN_EXPORT int cudaGraphLaunch(Executable* executable, Stream* stream) {
  return runtime(__func__, [&] {
    enqueue(stream_for_work(stream), [graph = *executable] {
      for (const Work& node : *graph) node();
    });
  });
}

STANDIN_EXPORT int cudaGraphDestroy(Graph* graph) {
  return runtime(__func__, [&] { delete graph; });
}

STANDIN_EXPORT int cudaGraphExecDestroy(Executable* executable) {
  return runtime(__func__, [&] { delete executable; });
}

STANDIN_EXPORT int cudaLaunchKernel() { return refuse_kernel(__func__); }
STANDIN_EXPORT int cudaLaunchKernelExC() { return refuse_kernel(__func__); }
STANDIN_EXPORT int __cudaLaunchKernel() { return refuse_kernel(__func__); }
// A failure here makes the code that nvcc generates skip the launch.
STANDIN_EXPORT int __cudaPushCallConfiguration() { return refuse_kernel(__func__); }

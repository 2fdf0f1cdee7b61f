#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

/// The part of CUDA's driver API that Vitrify uses, found in libcuda.so.1 when it is first needed.
/// So neither building nor running needs a toolkit.
namespace vitrify::cuda {

using Result = int;
using Context = struct ContextHandle*;
using Event = struct EventHandle*;
using Function = struct FunctionHandle*;
using CudaGraph = struct GraphHandle*;
using GraphNode = struct GraphNodeHandle*;
using ExecutableGraph = struct ExecutableGraphHandle*;
using MemoryPool = struct MemoryPoolHandle*;
using Module = struct ModuleHandle*;
using Stream = struct StreamHandle*;

// The numbers of cuda.h's enumerators.
namespace api {
inline constexpr Result out_of_memory = 2;
inline constexpr Result no_device = 100;
inline constexpr int kilohertz = 13;
inline constexpr int multiprocessor_count = 16;
inline constexpr int memory_kilohertz = 36;
inline constexpr int memory_bus_bits = 37;
inline constexpr int capability_major = 75;
inline constexpr int capability_minor = 76;
inline constexpr int most_shared_memory_per_block = 97;
inline constexpr int function_dynamic_shared_bytes = 8;
inline constexpr int jit_error_log = 5;
inline constexpr int jit_error_log_bytes = 6;
inline constexpr unsigned host_portable_and_mapped = 3;
inline constexpr unsigned event_without_timing = 2;
inline constexpr int capture_mode_relaxed = 2;
inline constexpr unsigned stream_without_blocking = 1;
inline constexpr int pool_release_threshold = 4;
inline constexpr int pointer_memory_type = 2;
inline constexpr int pointer_device_ordinal = 9;
inline constexpr unsigned memory_of_device = 2;

/// `CUmemPoolProps`, for plain memory of one card.
struct PoolProperties {
  int allocation_type = 1;
  int handle_types = 0;
  int location_type = 1;
  int ordinal;
  void* security = nullptr;
  std::array<unsigned char, 64> reserved{};
};

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
struct KernelNode {
  Function function;
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  void** parameters;
  void** extra = nullptr;
  void* kernel = nullptr;
  Context context = nullptr;
};

/// `CUgraphEdgeData`, for a kernel that may start once the one before it allows that.
struct EarlyStart {
  unsigned char from_port = 1;
  unsigned char to_port = 0;
  unsigned char type = 1;
  std::array<unsigned char, 5> reserved{};
};

/// `CUtensorMap`.
struct alignas(64) EncodedMap {
  std::array<uint64_t, 16> words;
};
inline constexpr int map_of_bytes = 0;
inline constexpr int map_of_halves = 1;
inline constexpr int map_not_interleaved = 0;
inline constexpr int map_swizzle_128 = 3;
inline constexpr int map_fetches_128 = 2;
inline constexpr int map_fills_zeros = 0;
}  // namespace api

// The member, the symbol, and the parameters. An address on a card is passed as a pointer.
#define VITRIFY_DRIVER_FUNCTIONS(X)                                                                \
  X(init, cuInit, unsigned)                                                                        \
  X(version, cuDriverGetVersion, int*)                                                             \
  X(error_name, cuGetErrorName, Result, const char**)                                              \
  X(error_text, cuGetErrorString, Result, const char**)                                            \
  X(count_devices, cuDeviceGetCount, int*)                                                         \
  X(find_device, cuDeviceGet, int*, int)                                                           \
  X(device_name, cuDeviceGetName, char*, int, int)                                                 \
  X(device_attribute, cuDeviceGetAttribute, int*, int, int)                                        \
  X(retain_primary_context, cuDevicePrimaryCtxRetain, Context*, int)                               \
  X(push_context, cuCtxPushCurrent_v2, Context)                                                    \
  X(pop_context, cuCtxPopCurrent_v2, Context*)                                                     \
  X(load_module, cuModuleLoadDataEx, Module*, const void*, unsigned, int*, void**)                 \
  X(find_function, cuModuleGetFunction, Function*, Module, const char*)                            \
  X(set_function_attribute, cuFuncSetAttribute, Function, int, int)                                \
  X(launch, cuLaunchKernel, Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,  \
    unsigned, Stream, void**, void**)                                                              \
  X(allocate_host, cuMemHostAlloc, void**, size_t, unsigned)                                       \
  X(free_host, cuMemFreeHost, void*)                                                               \
  X(fill_words, cuMemsetD32Async, void*, unsigned, size_t, Stream)                                 \
  X(wait_for_stream, cuStreamSynchronize, Stream)                                                  \
  X(is_capturing, cuStreamIsCapturing, Stream, int*)                                               \
  X(order_after, cuStreamWaitEvent, Stream, Event, unsigned)                                       \
  X(create_event, cuEventCreate, Event*, unsigned)                                                 \
  X(record_event, cuEventRecord, Event, Stream)                                                    \
  X(wait_for_event, cuEventSynchronize, Event)                                                     \
  X(milliseconds_between, cuEventElapsedTime, float*, Event, Event)                                \
  X(destroy_event, cuEventDestroy_v2, Event)                                                       \
  X(allocate, cuMemAlloc_v2, void**, size_t)                                                       \
  X(free, cuMemFree_v2, void*)                                                                     \
  X(copy, cuMemcpyAsync, void*, const void*, size_t, Stream)                                       \
  X(describe_pointer, cuPointerGetAttributes, unsigned, const int*, void**, const void*)           \
  X(create_pool, cuMemPoolCreate, MemoryPool*, const api::PoolProperties*)                         \
  X(set_pool_attribute, cuMemPoolSetAttribute, MemoryPool, int, void*)                             \
  X(destroy_pool, cuMemPoolDestroy, MemoryPool)                                                    \
  X(allocate_from_pool, cuMemAllocFromPoolAsync, void**, size_t, MemoryPool, Stream)               \
  X(free_in_order, cuMemFreeAsync, void*, Stream)                                                  \
  X(create_stream, cuStreamCreate, Stream*, unsigned)                                              \
  X(create_graph, cuGraphCreate, CudaGraph*, unsigned)                                             \
  X(add_kernel_node, cuGraphAddKernelNode_v2, GraphNode*, CudaGraph, const GraphNode*, size_t,     \
    const api::KernelNode*)                                                                        \
  X(add_event_node, cuGraphAddEventRecordNode, GraphNode*, CudaGraph, const GraphNode*, size_t,    \
    Event)                                                                                         \
  X(add_graph_node, cuGraphAddChildGraphNode, GraphNode*, CudaGraph, const GraphNode*, size_t,     \
    CudaGraph)                                                                                     \
  X(instantiate, cuGraphInstantiateWithFlags, ExecutableGraph*, CudaGraph, unsigned long long)     \
  X(update_kernel_node, cuGraphExecKernelNodeSetParams_v2, ExecutableGraph, GraphNode,             \
    const api::KernelNode*)                                                                        \
  X(launch_graph, cuGraphLaunch, ExecutableGraph, Stream)                                          \
  X(destroy_graph, cuGraphDestroy, CudaGraph)                                                      \
  X(destroy_executable_graph, cuGraphExecDestroy, ExecutableGraph)                                 \
  X(encode_tiles, cuTensorMapEncodeTiled, api::EncodedMap*, int, uint32_t, int64_t,                \
    const uint64_t*, const uint64_t*, const uint32_t*, const uint32_t*, int, int, int, int)        \
  X(encode_windows, cuTensorMapEncodeIm2col, api::EncodedMap*, int, uint32_t, int64_t,             \
    const uint64_t*, const uint64_t*, const int*, const int*, uint32_t, uint32_t, const uint32_t*, \
    int, int, int, int)                                                                            \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int*)

/// Throws for any result but success: `std::bad_alloc` for a lack of memory.
void check(Result result, const char* symbol);

template <typename... Parameters>
struct DriverFunction {
  const char* symbol;
  Result (*unchecked)(Parameters...) = nullptr;

  void operator()(Parameters... arguments) const { check(unchecked(arguments...), symbol); }
};

struct Driver {
#define VITRIFY_MEMBER(member, symbol, ...) DriverFunction<__VA_ARGS__> member{#symbol};
  VITRIFY_DRIVER_FUNCTIONS(VITRIFY_MEMBER)
#undef VITRIFY_MEMBER
  /// A driver has it from `least_driver_to_start_early` on.
  DriverFunction<CudaGraph, const GraphNode*, const GraphNode*, const api::EarlyStart*, size_t>
      add_edges{"cuGraphAddDependencies_v2"};
};

/// Starts the driver on first use. Throws `ErrorKind::Device` if there is none, or it is too old.
const Driver& driver();

/// Whether `driver` has succeeded in this very process.
bool is_driver_started();

/// The newest CUDA that the driver supports, such as 13020 for 13.2.
int driver_version();

}  // namespace vitrify::cuda

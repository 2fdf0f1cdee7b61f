#pragma once

#include <cstddef>
#include <cstdint>

/// The part of CUDA's driver API that Vitrify uses, found in libcuda.so.1 when it is first needed.
/// So neither building nor running needs a toolkit.
namespace vitrify::cuda {

using Result = int;
using Context = struct ContextHandle*;
using Event = struct EventHandle*;
using Function = struct FunctionHandle*;
using Module = struct ModuleHandle*;
using Stream = struct StreamHandle*;

// The numbers of cuda.h's enumerators.
namespace api {
inline constexpr Result out_of_memory = 2;
inline constexpr Result no_device = 100;
inline constexpr int multiprocessor_count = 16;
inline constexpr int capability_major = 75;
inline constexpr int capability_minor = 76;
inline constexpr int most_shared_memory_per_block = 97;
inline constexpr int function_dynamic_shared_bytes = 8;
inline constexpr int jit_error_log = 5;
inline constexpr int jit_error_log_bytes = 6;
inline constexpr unsigned host_portable_and_mapped = 3;
inline constexpr unsigned event_without_timing = 2;
inline constexpr int capture_mode_relaxed = 2;
}  // namespace api

// The member, the symbol, and the parameters. An address on a card is passed as a pointer.
#define VITRIFY_DRIVER_FUNCTIONS(X)                                                               \
  X(init, cuInit, unsigned)                                                                       \
  X(version, cuDriverGetVersion, int*)                                                            \
  X(error_name, cuGetErrorName, Result, const char**)                                             \
  X(error_text, cuGetErrorString, Result, const char**)                                           \
  X(count_devices, cuDeviceGetCount, int*)                                                        \
  X(find_device, cuDeviceGet, int*, int)                                                          \
  X(device_name, cuDeviceGetName, char*, int, int)                                                \
  X(device_attribute, cuDeviceGetAttribute, int*, int, int)                                       \
  X(retain_primary_context, cuDevicePrimaryCtxRetain, Context*, int)                              \
  X(push_context, cuCtxPushCurrent_v2, Context)                                                   \
  X(pop_context, cuCtxPopCurrent_v2, Context*)                                                    \
  X(load_module, cuModuleLoadDataEx, Module*, const void*, unsigned, int*, void**)                \
  X(find_function, cuModuleGetFunction, Function*, Module, const char*)                           \
  X(set_function_attribute, cuFuncSetAttribute, Function, int, int)                               \
  X(launch, cuLaunchKernel, Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, Stream, void**, void**)                                                             \
  X(allocate_host, cuMemHostAlloc, void**, size_t, unsigned)                                      \
  X(fill_words, cuMemsetD32Async, void*, unsigned, size_t, Stream)                                \
  X(copy_to_host, cuMemcpyDtoHAsync_v2, void*, const void*, size_t, Stream)                       \
  X(wait_for_stream, cuStreamSynchronize, Stream)                                                 \
  X(is_capturing, cuStreamIsCapturing, Stream, int*)                                              \
  X(order_after, cuStreamWaitEvent, Stream, Event, unsigned)                                      \
  X(create_event, cuEventCreate, Event*, unsigned)                                                \
  X(record_event, cuEventRecord, Event, Stream)                                                   \
  X(wait_for_event, cuEventSynchronize, Event)                                                    \
  X(milliseconds_between, cuEventElapsedTime, float*, Event, Event)                               \
  X(destroy_event, cuEventDestroy_v2, Event)                                                      \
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
};

/// Starts the driver on first use. Throws `ErrorKind::Device` if there is none, or it is too old.
const Driver& driver();

/// Whether `driver` has succeeded in this very process.
bool is_driver_started();

/// The newest CUDA that the driver supports, such as 13020 for 13.2.
int driver_version();

}  // namespace vitrify::cuda

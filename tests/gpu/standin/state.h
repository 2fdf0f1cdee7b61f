// What the stand-in's two interfaces, the driver's and the runtime's, have in common.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>

#include "interpreter/interpreter.h"

#define STANDIN_EXPORT extern "C" [[gnu::visibility("default")]]

namespace standin {

// The driver and the runtime give these errors the same numbers.
enum Status : int {
  success = 0,
  invalid_value = 1,
  out_of_memory = 2,
  not_initialized = 3,
  no_device = 100,
  invalid_device = 101,
  invalid_context = 201,
  no_binary = 209,
  invalid_ptx = 218,
  unsupported_ptx_version = 222,
  invalid_handle = 400,
  illegal_state = 401,
  not_found = 500,
  not_ready = 600,
  illegal_address = 700,
  not_supported = 801,
  capture_unsupported = 900,
  capture_invalidated = 901,
  capture_merge = 902,
  capture_unmatched = 903,
  capture_unjoined = 904,
  capture_isolation = 905,
  captured_event = 907,
  capture_wrong_thread = 908,
};

const char* status_name(int status);
// For an error that the stand-in raised, this says what was wrong.
const char* status_text(int status);

struct Refusal {
  Status status;
  std::string reason;
};
[[noreturn]] void refuse(Status status, std::string reason);

struct Card {
  const char* key;
  const char* name;
  int major, minor, multiprocessors, threads_per_multiprocessor;
  uint32_t most_shared_bytes;
  uint64_t memory_bytes;
  int megahertz, memory_megahertz, memory_bus_bits;
};
const Card& card();
int device_attribute(int attribute);
int driver_version();

constexpr int device_count = 4;
constexpr int newest_driver = 13020;
constexpr uint32_t default_shared_bytes = 48 * 1024;

// standin_control.py mirrors these two.
struct Counters {
  uint64_t launches, waits, graph_launches, node_updates, graphs, early_starts;
  uint64_t calls[device_count], driver_calls[device_count];
  ptx::Counts kernels;
};
struct LaunchRecord {
  uint64_t stream, function;
  int32_t device;
  uint32_t shared_bytes;
  ptx::Extent grid, block;
  char kernel[128];
  uint64_t slots[64];  // The first of its arguments.
  uint8_t maps[2][128];
  uint64_t map_count;
};

struct Device {
  bool active = false;
  uint64_t used_bytes = 0;
  std::string fault;  // Sticky: every later call on the device fails.
};

struct Injection {
  int status;
  uint64_t calls_left;
};

struct State {
  Device devices[device_count];
  bool initialized = false, forked = false;
  Counters counters = {};
  std::deque<LaunchRecord> launches;
  std::map<std::string, Injection, std::less<>> injections;
  uint64_t memory_limit = ~uint64_t{0};
  ptx::Options options;
  bool skips_kernels = false;
  // Each function then runs only once, and its work is counted apart.
  bool surveys = false;
  std::map<const void*, ptx::Counts> surveyed;
  std::string last_fault;
  int last_status = success;
};
State& state();

// While this is positive, the thread works for the eager shim and nothing that it does is counted.
int& uncounted();
void count_wait();

// Each device has one context, its primary one. The runtime replaces the top of the thread's stack.
void check_device(int device);
void push_context(int device);
int pop_context();
void set_context(int device);
int top_context();  // -1 if there is none.
// The device that a call works on, which is counted as touched. The runtime falls back on the
// first.
int use_device();
// Refuses a device that has had a fault.
void check_health(int device);
bool in_driver();

enum class Interface : uint8_t { driver, runtime, control };
int run_call(const char* symbol, Interface interface, void (*body)(const void*),
             const void* context);
int& last_runtime_status();

// Runs the body of an exported function under the lock, and turns a refusal into its status.
template <class Body>
int call(const char* symbol, Interface interface, const Body& body) {
  return run_call(
      symbol, interface, [](const void* context) { (*static_cast<const Body*>(context))(); },
      &body);
}

}  // namespace standin

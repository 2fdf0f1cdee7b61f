// Streams, events and graphs. Work runs only when a wait forces it, and then only the work that
// the wait depends on. No stream waits implicitly for another, which is so for PyTorch's.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "state.h"

namespace standin {

using Work = std::function<void()>;
using Graph = std::vector<Work>;

enum CaptureMode : int { global_mode, thread_local_mode, relaxed_mode };

struct Stream;
// How many of each stream's captured nodes are known to come first.
using Progress = std::map<const Stream*, uint64_t>;

struct Capture {
  uint64_t id;
  CaptureMode mode;
  const void* thread;
  std::vector<Stream*> streams;  // The first began it.
  Graph* graph;
  bool invalidated = false, ended = false;
};

struct Stream {
  int device = 0;
  int priority = 0;
  std::deque<Work> queue;
  uint64_t done = 0;
  bool running = false;
  std::shared_ptr<Capture> capture;
  Progress progress;
};

struct Event;

Stream* create_stream(int priority);
void destroy_stream(const Stream* handle);
// Null is the default stream of the given device.
Stream& find_stream(const Stream* handle, int device);
// The stream for a call that adds work, which must belong to the current device.
Stream& stream_for_work(const Stream* handle);
// The stream for a call that waits or asks, which the runtime allows from any device.
Stream& stream_for_query(const Stream* handle);

void enqueue(Stream& stream, Work work);
// These two run work without counting a wait or reporting a fault.
void drain(Stream& stream);
void drain_device(int device);
void synchronize(Stream& stream);
void synchronize_device(int device);
void query(Stream& stream);

Event* create_event(unsigned flags);
void destroy_event(Event* handle);
void record_event(Event* handle, Stream& stream);
void wait_for_event(Stream& stream, Event* handle);
void synchronize_event(Event* handle);
void query_event(Event* handle);
float elapsed_milliseconds(Event* start, Event* end);

// 0: none, 1: active, 2: invalidated.
int capture_status(const Stream& stream);
void begin_capture(Stream& stream, CaptureMode mode);
Graph* end_capture(Stream& stream);
void exchange_capture_mode(int* mode);
// Refuses a call that CUDA deems unsafe during a capture, and invalidates that capture.
void check_safe_from_capture();

}  // namespace standin

#include "streams.h"

#include <algorithm>
#include <chrono>
#include <set>

namespace standin {

// One recording of an event.
struct Mark {
  Stream* stream;
  uint64_t position;
  double milliseconds;
  std::shared_ptr<Capture> capture;
  Progress progress;
};

struct Event {
  int device;
  bool timed;
  std::shared_ptr<Mark> mark;
};

namespace {

constexpr unsigned disable_timing = 2;
// A query runs nothing, but a loop that polls must end. So this many in a row count as a wait.
constexpr int most_polls = 1000;

struct Registry {
  Stream defaults[device_count];
  std::set<const Stream*> streams;
  std::deque<Stream> created;  // Never freed, since work can outlive its stream.
  std::set<const Event*> events;
  std::vector<std::shared_ptr<Capture>> captures;
  uint64_t capture_count = 0;
  double busy_milliseconds = 0;
  int polls = 0;
};

Registry& registry() {
  static Registry* const instance = [] {
    auto* made = new Registry;
    for (int device = 0; device < device_count; ++device) made->defaults[device].device = device;
    return made;
  }();
  return *instance;
}

// Its address also identifies the thread.
thread_local CaptureMode thread_mode = global_mode;

uint64_t end_of(const Stream& stream) { return stream.done + stream.running + stream.queue.size(); }

void drain_to(Stream& stream, uint64_t position) {
  while (!stream.running && stream.done < position) {
    const Work work = std::move(stream.queue.front());
    stream.queue.pop_front();
    stream.running = true;
    const double busy = registry().busy_milliseconds;
    const auto start = std::chrono::steady_clock::now();
    std::string& fault = state().devices[stream.device].fault;
    try {
      if (fault.empty()) work();
    } catch (const std::exception& error) {
      state().last_fault = fault = error.what();
    }
    const std::chrono::duration<double, std::milli> taken =
        std::chrono::steady_clock::now() - start;
    registry().busy_milliseconds = busy + taken.count();
    stream.running = false;
    ++stream.done;
  }
}

void poll(Stream& stream, uint64_t position) {
  check_safe_from_capture();
  if (stream.done < position) {
    if (++registry().polls < most_polls) refuse(not_ready, "");
    registry().polls = 0;
    count_wait();
    drain_to(stream, position);
  }
  check_health(stream.device);
}

[[noreturn]] void invalidate(Capture& capture, Status status, const char* reason) {
  capture.invalidated = true;
  refuse(status, reason);
}

void check_not_capturing(const Stream& stream) {
  if (stream.capture) invalidate(*stream.capture, capture_unsupported, "the stream is capturing");
}

Event& find_event(Event* handle) {
  if (!registry().events.contains(handle)) refuse(invalid_handle, "no such event");
  if (in_driver() && use_device() != handle->device) {
    refuse(invalid_handle, "the event belongs to another context");
  }
  return *handle;
}

// Null if the event was never recorded.
Mark* uncaptured_mark(Event* handle) {
  Mark* mark = find_event(handle).mark.get();
  if (mark && mark->capture) invalidate(*mark->capture, captured_event, "the event was captured");
  return mark;
}

}  // namespace

Stream* create_stream(int priority) {
  const int device = use_device();
  Stream& stream = registry().created.emplace_back();
  stream.device = device;
  stream.priority = priority;
  registry().streams.insert(&stream);
  return &stream;
}

void destroy_stream(const Stream* handle) {
  if (!registry().streams.erase(handle)) refuse(invalid_handle, "no such stream");
}

Stream& find_stream(const Stream* handle, int device) {
  constexpr uintptr_t legacy_stream = 1;
  if (reinterpret_cast<uintptr_t>(handle) <= legacy_stream) return registry().defaults[device];
  if (!registry().streams.contains(handle)) refuse(invalid_handle, "no such stream");
  return *const_cast<Stream*>(handle);
}

Stream& stream_for_work(const Stream* handle) {
  const int device = use_device();
  Stream& stream = find_stream(handle, device);
  if (stream.device != device) refuse(invalid_handle, "the stream belongs to another context");
  check_health(device);
  return stream;
}

Stream& stream_for_query(const Stream* handle) {
  if (in_driver()) return stream_for_work(handle);
  return find_stream(handle, registry().streams.contains(handle) ? handle->device : use_device());
}

void enqueue(Stream& stream, Work work) {
  registry().polls = 0;
  if (!stream.capture) return stream.queue.push_back(std::move(work));
  if (stream.capture->invalidated) refuse(capture_invalidated, "the capture has failed");
  stream.capture->graph->push_back(std::move(work));
  ++stream.progress[&stream];
}

void drain(Stream& stream) { drain_to(stream, end_of(stream)); }

void drain_device(int device) {
  drain(registry().defaults[device]);
  for (size_t i = 0; i < registry().created.size(); ++i) {
    if (registry().created[i].device == device) drain(registry().created[i]);
  }
}

void synchronize(Stream& stream) {
  check_not_capturing(stream);
  check_safe_from_capture();
  count_wait();
  drain(stream);
  check_health(stream.device);
}

void synchronize_device(int device) {
  for (const auto& capture : registry().captures) {
    if (capture->streams.front()->device == device) check_not_capturing(*capture->streams.front());
  }
  count_wait();
  drain_device(device);
  check_health(device);
}

void query(Stream& stream) {
  check_not_capturing(stream);
  poll(stream, end_of(stream));
}

Event* create_event(unsigned flags) {
  auto* event = new Event{use_device(), !(flags & disable_timing), nullptr};
  registry().events.insert(event);
  return event;
}

void destroy_event(Event* handle) {
  registry().events.erase(&find_event(handle));
  delete handle;
}

void record_event(Event* handle, Stream& stream) {
  Event& event = find_event(handle);
  if (event.device != stream.device) refuse(invalid_handle, "the event is of another device");
  const auto mark = event.mark = std::make_shared<Mark>(
      Mark{&stream, end_of(stream), registry().busy_milliseconds, stream.capture, stream.progress});
  if (stream.capture || stream.done == mark->position) return;
  ++mark->position;
  enqueue(stream, [mark] { mark->milliseconds = registry().busy_milliseconds; });
}

void wait_for_event(Stream& stream, Event* handle) {
  // CUDA lets a stream wait for another device's event.
  if (!registry().events.contains(handle)) refuse(invalid_handle, "no such event");
  const std::shared_ptr<Mark> mark = handle->mark;
  if (!mark) return;
  if (!mark->capture) {
    if (stream.capture) invalidate(*stream.capture, capture_isolation, "the event is not captured");
    return enqueue(stream, [mark] { drain_to(*mark->stream, mark->position); });
  }
  if (mark->capture->ended) refuse(invalid_value, "the event belongs to a capture that has ended");
  if (!stream.capture) {
    if (&stream == &registry().defaults[stream.device]) {
      invalidate(*mark->capture, capture_unsupported, "the default stream cannot join a capture");
    }
    stream.capture = mark->capture;
    stream.capture->streams.push_back(&stream);
  }
  if (stream.capture != mark->capture) invalidate(*stream.capture, capture_merge, "two captures");
  for (const auto& [other, count] : mark->progress) {
    stream.progress[other] = std::max(stream.progress[other], count);
  }
}

void synchronize_event(Event* handle) {
  const Mark* mark = uncaptured_mark(handle);
  check_safe_from_capture();
  count_wait();
  const int device = handle->device;
  if (mark) drain_to(*mark->stream, mark->position);
  check_health(device);
}

void query_event(Event* handle) {
  if (const Mark* mark = uncaptured_mark(handle)) poll(*mark->stream, mark->position);
}

float elapsed_milliseconds(Event* start, Event* end) {
  const Mark* marks[] = {uncaptured_mark(start), uncaptured_mark(end)};
  if (!marks[0] || !marks[1] || !start->timed || !end->timed || start->device != end->device) {
    refuse(invalid_handle, "both events must be timed, recorded and of one device");
  }
  for (const Mark* mark : marks) {
    if (mark->stream->done < mark->position) refuse(not_ready, "");
  }
  return static_cast<float>(marks[1]->milliseconds - marks[0]->milliseconds);
}

int capture_status(const Stream& stream) {
  return stream.capture ? 1 + stream.capture->invalidated : 0;
}

void begin_capture(Stream& stream, CaptureMode mode) {
  if (&stream == &registry().defaults[stream.device]) {
    refuse(capture_unsupported, "the default stream cannot capture");
  }
  if (stream.capture) refuse(illegal_state, "the stream is already capturing");
  stream.capture = std::make_shared<Capture>(
      Capture{++registry().capture_count, mode, &thread_mode, {&stream}, new Graph});
  registry().captures.push_back(stream.capture);
}

Graph* end_capture(Stream& stream) {
  const std::shared_ptr<Capture> capture = stream.capture;
  if (!capture) refuse(illegal_state, "the stream is not capturing");
  if (capture->streams.front() != &stream) invalidate(*capture, capture_unmatched, "wrong stream");
  if (capture->mode != relaxed_mode && capture->thread != &thread_mode) {
    refuse(capture_wrong_thread, "another thread began the capture");
  }
  Progress joined = stream.progress;
  bool unjoined = false;
  for (Stream* member : capture->streams) {
    unjoined |= joined[member] < member->progress[member];
    member->capture = nullptr;
    member->progress.clear();
  }
  capture->ended = true;
  std::erase(registry().captures, capture);
  std::unique_ptr<Graph> graph(capture->graph);
  if (capture->invalidated) refuse(capture_invalidated, "after " + state().last_fault);
  if (unjoined) refuse(capture_unjoined, "a stream joined the capture and was not waited for");
  return graph.release();
}

void exchange_capture_mode(int* mode) {
  if (*mode < global_mode || *mode > relaxed_mode) refuse(invalid_value, "no such mode");
  const int previous = thread_mode;
  thread_mode = static_cast<CaptureMode>(*mode);
  *mode = previous;
}

void check_safe_from_capture() {
  if (thread_mode == relaxed_mode) return;
  for (const auto& capture : registry().captures) {
    const bool forbids = capture->thread == &thread_mode
                             ? capture->mode != relaxed_mode
                             : capture->mode == global_mode && thread_mode == global_mode;
    if (forbids) invalidate(*capture, capture_unsupported, "the call is unsafe during a capture");
  }
}

}  // namespace standin

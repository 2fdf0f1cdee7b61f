#pragma once

#include <stdexcept>

namespace ptx {

// A module that cannot be loaded, or a kernel that broke a rule.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What a check throws. The executor turns it into a Fault that names the line and the block.
struct ThreadFault : std::runtime_error {
  ThreadFault(unsigned culprit, const char* message) : runtime_error(message), thread(culprit) {}
  unsigned thread;
};

[[noreturn, gnu::cold, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);
[[noreturn, gnu::cold, gnu::format(printf, 2, 3)]] void fail_thread(unsigned thread,
                                                                    const char* format, ...);

}  // namespace ptx

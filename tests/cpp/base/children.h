#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <functional>

namespace vitrify {

/// Forks a child whose exit status says whether `body` held. An alarm ends one that hangs. An
/// exception ends it too, or it would go on to run the parent's remaining tests.
inline pid_t start_child(const std::function<bool()>& body) noexcept {
  const pid_t child = fork();
  if (child != 0) return child;
  alarm(60);
  _exit(body() ? 0 : 1);
}

/// As `waitpid` gives it: 0 for success.
inline int status_of(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

inline bool holds_in_child(const std::function<bool()>& body) {
  return status_of(start_child(body)) == 0;
}

}  // namespace vitrify

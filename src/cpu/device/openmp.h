#pragma once

#include <functional>
#include <optional>

namespace vitrify::cpu {

/// The entry points of GNU's OpenMP runtime. LLVM's and Intel's have them too.
struct OpenMp {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread_number)();
  int (*team_size)();   ///< Of the regions that the calling thread's other libraries start.
  int (*processors)();  ///< Those that the process had before the runtime bound any thread.
  int (*binding)();     ///< Not 0 if the runtime binds each thread to a core, the caller included.
  int (*pause)(int kind);  ///< Null before OpenMP 5.

  void run(int threads, const std::function<void(int thread)>& work) const;
};

/// The runtime that PyTorch uses, or without PyTorch any that the process has loaded. Nothing in a
/// forked child where it might wait for threads that did not survive.
std::optional<OpenMp> current_openmp();

}  // namespace vitrify::cpu

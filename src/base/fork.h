#pragma once

#include <atomic>
#include <mutex>

/// A forked child has only the thread that forked, so it must inherit nothing that another thread
/// had locked or half made. Every lock in Vitrify is one of these, or is taken under a guard.
namespace vitrify {

/// While any thread has one, `fork` waits. Guards nest, and do not wait for one another.
///
/// Under one, never wait for a thread that may need one. Call the host only in a `Pause`, since
/// Python forks while it holds its own lock.
class ForkGuard {
 public:
  ForkGuard() { enter(); }
  ~ForkGuard() { leave(); }
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;

  /// Sets the calling thread's guards aside while it lives.
  class Pause {
   public:
    Pause();
    ~Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;

   private:
    int guards_;
  };

 private:
  friend class BriefMutex;
  static void enter();
  static void leave();
};

/// A mutex whose holder also has a `ForkGuard`, so a child finds it free and its data whole.
class BriefMutex {
 public:
  void lock() {
    ForkGuard::enter();
    mutex_.lock();
  }
  void unlock() {
    mutex_.unlock();
    ForkGuard::leave();
  }

 private:
  std::mutex mutex_;
};

/// A mutex for long work. A fork does not wait for it, and the child finds it free, so it suits
/// only work that can be abandoned at any point. Its holder may take a guard for the rest.
class AbandonableMutex {
 public:
  void lock();
  void unlock();

 private:
  std::atomic<int> holder_ = 0;  ///< The generation of the process that took it.
};

}  // namespace vitrify

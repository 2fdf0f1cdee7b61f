#include "base/fork.h"

#include <pthread.h>

#include <utility>

namespace vitrify {
namespace {

/// Guards share it, and a fork takes it alone. A fork goes first, or a busy process could starve
/// it.
constexpr pthread_rwlock_t open_gate = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
pthread_rwlock_t gate = open_gate;
thread_local int guards = 0;

/// One more in a child than in its parent.
int generation = 1;

// The thread that forks counts as guarded meanwhile, since other handlers may make guards.
void before_fork() {
  if (guards++ > 0) pthread_rwlock_unlock(&gate);
  pthread_rwlock_wrlock(&gate);
}

void resume_guard() {
  if (--guards > 0) pthread_rwlock_rdlock(&gate);
}

void in_parent() {
  pthread_rwlock_unlock(&gate);
  resume_guard();
}

void in_child() {
  ++generation;
  gate = open_gate;
  resume_guard();
}

[[maybe_unused]] const int watching_for_forks = pthread_atfork(before_fork, in_parent, in_child);

}  // namespace

void ForkGuard::enter() {
  if (guards++ == 0) pthread_rwlock_rdlock(&gate);
}

void ForkGuard::leave() {
  if (--guards == 0) pthread_rwlock_unlock(&gate);
}

ForkGuard::Pause::Pause() : guards_(std::exchange(guards, 0)) {
  if (guards_ > 0) pthread_rwlock_unlock(&gate);
}

ForkGuard::Pause::~Pause() {
  if (guards_ > 0) pthread_rwlock_rdlock(&gate);
  guards = guards_;
}

void AbandonableMutex::lock() {
  while (holder_.exchange(generation) == generation) holder_.wait(generation);
}

void AbandonableMutex::unlock() {
  holder_ = 0;
  holder_.notify_all();
}

}  // namespace vitrify

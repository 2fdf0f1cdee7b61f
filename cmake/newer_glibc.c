// What Debian's LLVM takes from a glibc that is newer than 2.28. Only a cross-built wheel links it.

#include <malloc.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/random.h>

/// Zero is always safe: counts of references are then kept atomically.
char __libc_single_threaded = 0;

/// It has no way to report a failure.
uint32_t arc4random(void) {
  uint32_t number;
  if (getentropy(&number, sizeof number) != 0) abort();
  return number;
}

struct mallinfo2 {
  size_t arena, ordblks, smblks, hblks, hblkhd, usmblks, fsmblks, uordblks, fordblks, keepcost;
};

/// LLVM reads only the bytes in use, for its timers.
struct mallinfo2 mallinfo2(void) {
  return (struct mallinfo2){.uordblks = (unsigned)mallinfo().uordblks};
}

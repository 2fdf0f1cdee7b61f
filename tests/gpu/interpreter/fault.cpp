#include "fault.h"

#include <cstdarg>
#include <cstdio>

namespace ptx {

void fail(const char* format, ...) {
  char message[2048];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  throw Fault(message);
}

void fail_thread(unsigned thread, const char* format, ...) {
  char message[512];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  throw ThreadFault(thread, message);
}

}  // namespace ptx

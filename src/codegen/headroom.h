#pragma once

/// LLVM does not survive an allocation that fails: it is built without exceptions, so unwinding
/// through it leaves its objects half made and its locks held. So it is entered only while the
/// system would grant it ample memory.
namespace vitrify::codegen {

/// Throws `std::bad_alloc` unless there is room to build, compile and link a kernel.
void require_headroom();

/// How many threads have room to do so at once: at least one, and at most `wanted`.
int threads_with_headroom(int wanted);

}  // namespace vitrify::codegen

#pragma once

/// Lets the host end long work, as Python must on Ctrl-C.
namespace vitrify {

/// Sets, for the process, what says whether the calling thread's work should end. It is asked about
/// ten times a second, and may itself compile programs, and run them under a
/// `cpu::WorkingMemoryInUse`.
void set_interruption_check(bool (*should_end)());

/// Throws `ErrorKind::Interrupted` if the host says so, and lets a fork through any guard. It costs
/// a reading of the clock. Do not call it within a parallel region, or under a `BriefMutex`.
void allow_interruption();

}  // namespace vitrify

#pragma once

#include <cstdint>

#include "cpu/isa.h"

/// The most that this machine can do, as the best of several runs of a generated kernel.
namespace vitrify::cpu {

/// Operations a second on float32, with every operand in a register.
double measure_peak_flops(const Target& target, int threads);

/// Bytes a second, if the threads read one block of `bytes` between them again and again.
double measure_bandwidth(const Target& target, int threads, int64_t bytes);

}  // namespace vitrify::cpu

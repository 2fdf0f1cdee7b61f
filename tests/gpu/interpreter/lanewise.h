// Makes a vectorised handler from a function of one lane.
#pragma once

#include <type_traits>
#include <utility>

#include "decoder.h"

namespace ptx {

template <class Function, class Signature = decltype(&Function::operator())>
struct Lanewise;

template <class Function, class Result, class... Arguments>
struct Lanewise<Function, Result (Function::*)(Arguments...) const> {
  using Bits = std::conditional_t<sizeof(Result) == 8, uint64_t, uint32_t>;
  using Lane = std::conditional_t<std::is_same_v<Result, bool>, uint32_t, Result>;

  static void loop(Lane* output, const Arguments*... inputs) {
    // The output may be one of the inputs, but never overlaps one in part.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC ivdep
#endif
    for (unsigned lane = 0; lane < lanes; ++lane) {
      if constexpr (std::is_same_v<Result, bool>) {
        output[lane] = Function()(inputs[lane]...) ? ~0U : 0;
      } else {
        output[lane] = Function()(inputs[lane]...);
      }
    }
  }

  template <size_t... Index>
  static void run(Warp& warp, const Instruction& instruction, Mask mask) {
    alignas(32) Bits partial[lanes];
    Bits* output = warp.at<Bits>(instruction.operands[0]);
    loop(reinterpret_cast<Lane*>(mask == all_lanes ? output : partial),
         warp.at<Arguments>(instruction.operands[Index + 1])...);
    if (mask != all_lanes) blend(output, partial, mask);
  }

  template <size_t... Index>
  static Operation operation(std::index_sequence<Index...>) {
    return {run<Index...>, sizeof(Result) == 8};
  }
  static Operation operation() { return operation(std::index_sequence_for<Arguments...>()); }
};

// The function also runs on inactive lanes, so it must be safe for any arguments.
template <class Function>
Operation lanewise(Function) {
  return Lanewise<Function>::operation();
}

}  // namespace ptx

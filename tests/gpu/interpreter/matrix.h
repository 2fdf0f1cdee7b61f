// What mma.sync and wgmma share.
#pragma once

#include <span>

#include "decoder.h"

namespace ptx {

struct MatrixTypes {
  // Of 16 rows by 8 columns. Its operands are four of D, four of A, two of B and four of C.
  Handler multiply;
  Type sums;
  unsigned depth;
};

// Takes the types of D, A and B.
MatrixTypes take_matrix_types(Decoder& decoder);
std::vector<Value> take_registers(Decoder& decoder, size_t operand, size_t count);
// Emits an instruction of the whole warp, and gives its results.
std::vector<Value> emit_collective(Decoder& decoder, Handler handler, size_t results,
                                   std::initializer_list<std::span<const Value>> operands);

void decode_warp_group(Decoder& decoder);

}  // namespace ptx

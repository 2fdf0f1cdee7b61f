#pragma once

#include <functional>

#include "cpu/emit/body_emitter.h"
#include "cpu/select/winograd.h"

/// The arithmetic of Winograd's transforms.
namespace vitrify::cpu {

/// One of a form's matrices times a vector.
using Matrix = codegen::Values (*)(const WinogradForm&, const codegen::Values&);

codegen::Values apply_input_matrix(const WinogradForm& form, const codegen::Values& values);
codegen::Values apply_output_matrix(const WinogradForm& form, const codegen::Values& values);
codegen::Values apply_filter_matrix(const WinogradForm& form, const codegen::Values& values);
codegen::Values apply_taps_matrix(const WinogradForm& form, const codegen::Values& values);

/// A vector of each tap of the emitter's panel and channel, in a kernel that keeps them.
codegen::Values load_taps(BodyEmitter emitter, const codegen::Value& column);

/// M X M^T, for the side x side square that `read` gives. Hands each result to `write`.
void transform(const WinogradForm& form, Matrix matrix, int side,
               const std::function<codegen::Value(int, int)>& read,
               const std::function<void(int, int, const codegen::Value&)>& write);

}  // namespace vitrify::cpu

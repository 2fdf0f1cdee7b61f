#pragma once

#include <span>
#include <string>
#include <string_view>

#include "kernel/kernel.h"

/// The parts of a kernel's text that are the same on every target.
namespace vitrify {

std::string to_string(const Loop& loop, std::span<const std::string_view> target_roles = {});
/// The attributes of attention or of a sort, each after a comma.
std::string print_form(const Computation& kernel);
/// An indented line for each operand, guard, instruction and store.
std::string print_body(const Computation& kernel);

}  // namespace vitrify

#pragma once

#include "subjects.h"

namespace vitrify::fuzz {

/// Changes a file whose header is text of a stated length, and mostly keeps that length true.
std::string mutate_header(std::string_view input, Random& random);

/// Changes the JSON of a program, often in all the places that must agree.
std::string mutate_program(std::string_view input, Random& random);

}  // namespace vitrify::fuzz

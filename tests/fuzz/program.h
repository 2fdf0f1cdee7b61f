#pragma once

#include "file/archive.h"
#include "subjects.h"

/// Files from a stranger who knows the format, and so gets the checksums right. An input is the
/// JSON of a file's program, with one more member, "stored", that names the inputs whose tensors
/// the file holds.
namespace vitrify::fuzz {

std::string program_text(const file::Archive& archive);

/// The checksummed file, with made-up tensors. Throws `BadFile` if it cannot tell which to make.
std::string program_file(std::string_view text);

/// Loads and plans the program. `choice` picks the processor, the sizes and the data. If it is odd,
/// code is generated too, and run if the tensors are small, with every buffer against a guard.
Outcome exercise(std::string_view text, uint64_t choice);

/// The same, with a choice that follows from the text.
Outcome attempt_program(std::string_view text);

}  // namespace vitrify::fuzz

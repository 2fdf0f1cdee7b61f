#include "subjects.h"

#include <array>

#include "mutate.h"
#include "program.h"
#include "readers.h"
#include "seeds.h"

namespace vitrify::fuzz {

std::span<const Subject> subjects() {
  static constexpr std::array<Subject, 4> all{{
      {"npy", attempt_npy, npy_seeds, mutate_header},
      {"safetensors", attempt_safetensors, safetensors_seeds, mutate_header},
      {"archive", attempt_archive, archive_seeds, mutate_header},
      {"program", attempt_program, program_seeds, mutate_program},
  }};
  return all;
}

}  // namespace vitrify::fuzz

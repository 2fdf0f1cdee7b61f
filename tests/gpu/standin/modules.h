#pragma once

#include "streams.h"

namespace standin {

struct Module;
struct Function;

Module* load_module(std::string_view text);
Function* find_function(const Module* module, std::string_view name);
void allow_shared_bytes(Function* function, int bytes);
bool starts_early(const Function& function);
// Copies the arguments.
Work bind_kernel(Function* function, const ptx::Extent& grid, const ptx::Extent& block,
                 uint32_t shared_bytes, void** arguments);
void launch(Function* function, const ptx::Extent& grid, const ptx::Extent& block,
            uint32_t shared_bytes, const Stream* handle, void** arguments);

}  // namespace standin

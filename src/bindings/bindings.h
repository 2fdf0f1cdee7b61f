#pragma once

#include <nanobind/nanobind.h>

/// The parts of `vitrify._core`. python/vitrify/_core.pyi documents what they define.
namespace vitrify::bindings {

namespace nb = nanobind;

void bind_errors(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_compiler(nb::module_& module);
void bind_quantization(nb::module_& module);
void bind_runner(nb::module_& module);
void bind_cuda(nb::module_& module);
void bind_storage(nb::module_& module);
void bind_snapshot(nb::module_& module);
void bind_dlpack(nb::module_& module);
void bind_model(nb::module_& module);
void bind_application(nb::module_& module);
void bind_reports(nb::module_& module);

// NOLINTNEXTLINE(performance-no-int-to-ptr): Python holds addresses as integers
inline void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

}  // namespace vitrify::bindings

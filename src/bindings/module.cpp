#include "bindings.h"
#include "interpreter.h"

NB_MODULE(_core, module) {
  using namespace vitrify::bindings;
  // PyTorch keeps compiled functions until the process ends.
  nb::set_leak_warnings(false);
  interpreter::examine();
  bind_errors(module);
  bind_graph(module);
  bind_compiler(module);
  bind_quantization(module);
  bind_runner(module);
  bind_cuda(module);
  bind_storage(module);
  bind_snapshot(module);
  bind_model(module);
  bind_application(module);
  bind_reports(module);
}

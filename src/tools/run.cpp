#include <utility>

#include "arguments.h"
#include "call.h"
#include "commands.h"
#include "text.h"

namespace vitrify::run {
namespace {

std::vector<file::Array> require_all(std::span<const std::optional<file::Array>> arrays,
                                     Ports ports) {
  std::vector<file::Array> inputs;
  for (const std::optional<file::Array>& given : arrays) {
    const deploy::Port& port = ports[inputs.size()];
    if (!given) misuse("no file gives input '{}', which is {}", port.name, describe_type(port));
    inputs.push_back(*given);
  }
  return inputs;
}

}  // namespace

void execute(const RunCommand& command) {
  // Every mistake is found before the wait for the compiler.
  file::Archive archive = open_entry(command);
  const deploy::Signature signature(archive);
  const std::vector<deploy::Port> ports = result_ports(signature);
  const std::vector<Destination> destinations = plan_outputs(command.outputs, ports);
  Call call(signature, require_all(given_inputs(command, archive, signature), signature.inputs()));

  deploy::Model model(std::move(archive), command.threads, command.device);
  if (command.seed) model.seed(*command.seed);
  call.run(model, command.threads);

  for (const Destination& destination : destinations) {
    write_output(destination, ports, call.results());
  }
  if (!destinations.empty()) return;
  for (size_t i = 0; i < ports.size(); ++i) {
    const file::Array& result = call.results()[i];
    fmt::print("{}: {}  {}\n", ports[i].name, file::describe(result.dtype, result.shape),
               describe_elements(result));
  }
}

}  // namespace vitrify::run

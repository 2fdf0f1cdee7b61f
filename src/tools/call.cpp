#include "call.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "arguments.h"

namespace vitrify::run {

file::Archive open_entry(const CallArguments& arguments) {
  file::Archive archive = deploy::open(arguments.program);
  if (!arguments.entry.empty()) {
    std::swap(archive.entries.front(),
              archive.entries[file::find_entry(archive.entries, arguments.entry)]);
  }
  return archive;
}

std::vector<std::optional<file::Array>> given_inputs(const CallArguments& arguments,
                                                     const file::Archive& archive,
                                                     const deploy::Signature& signature) {
  std::vector<std::optional<file::Array>> inputs =
      read_inputs(arguments.inputs, signature.inputs());
  if (arguments.texts.empty() && arguments.named_texts.empty()) return inputs;
  const apps::Application application(archive.files);
  apps::Texts texts;
  if (!arguments.texts.empty()) texts[application.first_text()] = arguments.texts;
  for (const auto& [name, text] : arguments.named_texts) texts[name].push_back(text);
  const deploy::Arrays made = application.tokenize(texts);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::string& name = signature.inputs()[i].name;
    if (!made.contains(name)) continue;
    if (inputs[i])
      misuse("input '{}' is given both a file and a text: give the other files by name", name);
    inputs[i] = made.at(name);
  }
  return inputs;
}

std::vector<deploy::Port> result_ports(const deploy::Signature& signature) {
  std::vector<deploy::Port> ports = signature.outputs();
  std::ranges::copy_if(signature.inputs(), std::back_inserter(ports), &deploy::Port::is_written);
  return ports;
}

Call::Call(const deploy::Signature& signature, std::vector<file::Array> inputs)
    : inputs_(std::move(inputs)), knows_output_shapes_(signature.knows_output_shapes()) {
  for (const file::Array& input : inputs_) input_views_.push_back(input.view());
  const Integers sizes = signature.bind(input_views_);
  const auto add_result = [&](DType dtype, const Integers& shape) {
    return results_.emplace_back(deploy::allocate(dtype, shape)).view();
  };
  for (size_t i = 0; i < signature.outputs().size(); ++i) {
    output_views_.push_back(
        add_result(signature.outputs()[i].type.dtype,
                   knows_output_shapes_ ? signature.output_shape(i, sizes) : Integers{0}));
  }
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (!signature.inputs()[i].is_written) continue;
    input_views_[i] = add_result(inputs_[i].dtype, inputs_[i].shape);
    written_.push_back(i);
  }
  restore();
}

void Call::restore() {
  for (const size_t i : written_) file::copy_elements(inputs_[i].view(), input_views_[i]);
}

void Call::run(deploy::Model& model, int threads) {
  if (knows_output_shapes_) return model.run(input_views_, output_views_, {.threads = threads});
  std::ranges::move(model.call(input_views_, {.threads = threads}), results_.begin());
}

}  // namespace vitrify::run

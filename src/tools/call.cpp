#include "call.h"

#include <algorithm>
#include <iterator>
#include <memory>
#include <utility>

#include "cpu/device/memory.h"

namespace vitrify::run {

file::Array allocate(DType dtype, const Integers& shape) {
  const auto bytes = static_cast<size_t>(file::count_bytes(dtype, shape));
  const auto block = std::make_shared<cpu::Block>(bytes);
  return {dtype, shape, file::Bytes(block, {block->data(), bytes})};
}

std::vector<deploy::Port> result_ports(const deploy::Signature& signature) {
  std::vector<deploy::Port> ports = signature.outputs();
  std::ranges::copy_if(signature.inputs(), std::back_inserter(ports), &deploy::Port::is_written);
  return ports;
}

Call::Call(const deploy::Signature& signature, std::vector<file::Array> inputs)
    : inputs_(std::move(inputs)) {
  for (const file::Array& input : inputs_) input_views_.push_back(input.view());
  const Integers sizes = signature.bind(input_views_);
  const auto add_result = [&](DType dtype, const Integers& shape) {
    return results_.emplace_back(allocate(dtype, shape)).view();
  };
  for (size_t i = 0; i < signature.outputs().size(); ++i) {
    output_views_.push_back(
        add_result(signature.outputs()[i].type.dtype, signature.output_shape(i, sizes)));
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
  model.run(input_views_, output_views_, threads);
}

}  // namespace vitrify::run

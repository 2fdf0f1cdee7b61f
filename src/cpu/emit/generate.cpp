#include "cpu/emit/generate.h"

#include "base/extent_codec.h"
#include "cpu/emit/templates.h"

namespace vitrify::cpu {
namespace {

std::shared_ptr<CompiledKernel> as_kernel(const Loaded& loaded, const Extent& scratch_bytes) {
  auto compiled = std::make_shared<CompiledKernel>();
  compiled->code = loaded.code;
  compiled->key = loaded.key;
  compiled->scratch_bytes = scratch_bytes;
  compiled->is_new = loaded.origin == Origin::Compiled;
  return compiled;
}

}  // namespace

Extent emit_template(BodyEmitter& emitter) {
  switch (emitter.kernel().kernel_template()) {
    case KernelTemplate::Loops: return emit_loops(emitter);
    case KernelTemplate::Sort: return emit_sort(emitter);
    case KernelTemplate::Product: return emit_product(emitter);
    case KernelTemplate::Attention: return emit_attention(emitter);
    case KernelTemplate::WinogradInput: return emit_winograd_input(emitter);
    case KernelTemplate::Winograd: return emit_winograd(emitter);
    case KernelTemplate::Stages: break;
  }
  return emit_stages(emitter);
}

Generated generate(const ScheduledKernel& kernel, const Target& target) {
  const Target own = kernel.fitted(target);
  Builder builder(own);
  BodyEmitter emitter(builder, kernel, kernel.writes());
  Extent scratch_bytes = emit_template(emitter);
  scratch_bytes = max(scratch_bytes, emit_consumers(emitter));
  return {builder.finish(), scratch_bytes};
}

std::shared_ptr<CompiledKernel> compile(const ScheduledKernel& kernel, const Target& target,
                                        codegen::Receipt& receipt) {
  Generated generated = generate(kernel, target);
  const Loaded loaded = load(std::move(generated.module));
  receipt = {loaded.key, {}};
  encode(generated.scratch_bytes, receipt.facts);
  return as_kernel(loaded, generated.scratch_bytes);
}

std::shared_ptr<CompiledKernel> reload(const ScheduledKernel& /*kernel*/, const Target& /*target*/,
                                       const codegen::Receipt& receipt) {
  const std::optional<Loaded> loaded = find_code(receipt.code);
  std::span<const int64_t> facts = receipt.facts;
  return loaded ? as_kernel(*loaded, decode_extent(facts)) : nullptr;
}

}  // namespace vitrify::cpu

#include "cuda/emit/generate.h"

#include <cmath>

#include "base/disk_cache.h"
#include "base/extent_codec.h"
#include "base/fork.h"
#include "codegen/backend.h"
#include "cuda/emit/templates.h"
#include "fusion/product.h"

namespace vitrify::cuda {
namespace {

/// The range of int32, less room for the threads and tiles that pass the end of a loop.
constexpr double most_narrow_index = 0x1p31 - 0x1p20;

double magnitude(const Extent& extent, std::span<const int64_t> sizes, double& most);

double magnitude(const Atom& atom, std::span<const int64_t> sizes, double& most) {
  if (atom.kind == Atom::Kind::Symbol) return std::abs(static_cast<double>(sizes[atom.id]));
  const double left = magnitude(atom.left, sizes, most);
  if (atom.kind == Atom::Kind::Variable) return left;
  const double right = magnitude(atom.right, sizes, most);
  if (atom.kind != Atom::Kind::FloorDiv) return std::max(left, right);
  const double divisor =
      atom.right.has_variables() ? 1 : std::abs(static_cast<double>(atom.right.evaluate(sizes)));
  return left / std::max(divisor, 1.0) + 1;
}

/// A bound on the value of `extent`. It raises `most` to that, and to those of its parts.
double magnitude(const Extent& extent, std::span<const int64_t> sizes, double& most) {
  double total = std::abs(static_cast<double>(extent.constant_term()));
  for (const Term& term : extent.terms()) {
    double part = std::abs(static_cast<double>(term.coefficient));
    for (const AtomPointer& factor : term.factors) part *= magnitude(*factor, sizes, most);
    total += part;
  }
  most = std::max(most, total);
  return total;
}

/// Every number that a kernel computes as an index.
class Indices {
 public:
  explicit Indices(const ScheduledKernel& kernel) {
    const auto add = [&](const Extent& extent) {
      extent.for_each_atom([&](const Atom& atom) {
        if (atom.kind == Atom::Kind::Symbol) symbols_ = std::max(symbols_, atom.id + 1);
        if (atom.kind == Atom::Kind::Variable) bounds_.insert(atom.left);
      });
      all_.insert(extent);
    };
    kernel.for_each_index(add);
    for (const Loop& loop : kernel.loops) add(loop.extent);
    for (const Guard& guard : kernel.guards) add(guard.bound);
    for (const Instruction& step : kernel.body) {
      if (const auto* bind = step.as<instruction::Bind>()) add(bind->bound);
    }
    add(kernel.iterations({Role::Parallel}));
    add(kernel.iterations({Role::Reduced}));
    add(kernel.maps.empty() ? kernel.task_count() : kernel.tile_count());
    for (const TensorMap& map : kernel.maps) map.for_each_extent(add);
    if (kernel.as<form::Sort>()) add(kernel.iterations({Role::Parallel, Role::Key}) * 2);
    while (!bounds_.empty()) add(bounds_.extract(bounds_.begin()).value());
  }

  /// One more than the highest symbol among them.
  int symbols() const { return symbols_; }

  bool are_narrow(std::span<const int64_t> sizes) const {
    double most = 0;
    for (const Extent& extent : all_) magnitude(extent, sizes, most);
    return most < most_narrow_index;
  }

  /// The form that most calls will use.
  DType usual_dtype() const { return symbols_ > 0 || are_narrow({}) ? DType::I32 : DType::I64; }

 private:
  std::set<Extent> all_;
  std::set<Extent> bounds_;  ///< Of variables, and not yet among the others.
  int symbols_ = 0;
};

struct Generated {
  codegen::Module module;
  Extent scratch_bytes;
  int64_t shared_bytes;
  bool may_raise;
};

Generated generate(const ScheduledKernel& kernel, int symbols, DType index_dtype) {
  Builder builder(kernel, symbols, index_dtype);
  std::vector<Access> writes;
  for (const Store& store : kernel.stores) writes.push_back(store.access);
  const BodyEmitter emitter(builder, kernel, writes);
  Extent scratch_bytes;
  if (kernel.maps.empty()) builder.wait_for_earlier_kernels();
  if (kernel.as<form::Loops>()) {
    emit_loops(emitter);
  } else if (!kernel.maps.empty()) {
    kernel.as<form::Attention>() ? emit_bulk_attention(emitter) : emit_bulk_product(emitter);
  } else if (kernel.as<form::Attention>()) {
    emit_attention(emitter);
  } else if (kernel.as<form::Sort>()) {
    scratch_bytes = emit_sort(emitter);
  } else if (std::holds_alternative<TileSchedule>(kernel.schedule)) {
    emit_product(emitter);
  }
  return {builder.finish(), scratch_bytes, builder.shared_bytes(), builder.may_raise()};
}

class GeneratedKernel final : public CompiledKernel {
 public:
  GeneratedKernel(const ScheduledKernel& kernel, const Target& target)
      : kernel_(kernel), indices_(kernel), ordinal_(target.ordinal) {
    threads = kernel.threads;
    symbols = indices_.symbols();
    halts = kernel.halts;
    starts_early = kernel.starts_early;
    maps = kernel.maps;
  }

  codegen::Receipt build() {
    Generated generated = generate(kernel_, symbols, indices_.usual_dtype());
    scratch_bytes = generated.scratch_bytes;
    shared_bytes = generated.shared_bytes;
    may_raise = generated.may_raise;
    codegen::Receipt receipt{fingerprint(generated.module), {shared_bytes, may_raise ? 1 : 0}};
    encode(scratch_bytes, receipt.facts);
    usual_ = load(receipt.code, std::move(generated.module), is_new);
    return receipt;
  }

  bool restore(const codegen::Receipt& receipt) {
    const std::optional<std::string> ptx = disk_cache::find(receipt.code);
    if (!ptx) return false;
    std::span<const int64_t> facts = receipt.facts;
    shared_bytes = decode_number(facts);
    may_raise = decode_number(facts) != 0;
    scratch_bytes = decode_extent(facts);
    if (ordinal_)
      usual_ = Card::open(*ordinal_).load(receipt.code, [&] { return *ptx; }, shared_bytes);
    return true;
  }

  Function function(std::span<const int64_t> sizes) const override {
    if (symbols == 0 || indices_.are_narrow(sizes)) return usual_;
    if (wide_.load() == nullptr) {
      const ForkGuard guard;  // LLVM has locks of its own.
      bool was_compiled = false;
      codegen::Module module = generate(kernel_, symbols, DType::I64).module;
      const Digest key = fingerprint(module);
      wide_ = load(key, std::move(module), was_compiled);
    }
    return wide_;
  }

 private:
  Function load(const Digest& key, codegen::Module module, bool& was_compiled) const {
    const auto find_ptx = [&] {
      if (std::optional<std::string> known = disk_cache::find(key)) return std::move(*known);
      std::string ptx = compile_to_assembly(std::move(module));
      disk_cache::insert(key, ptx);
      was_compiled = true;
      return ptx;
    };
    if (ordinal_) return Card::open(*ordinal_).load(key, find_ptx, shared_bytes);
    find_ptx();
    return nullptr;
  }

  ScheduledKernel kernel_;
  Indices indices_;
  std::optional<int> ordinal_;
  Function usual_ = nullptr;
  mutable std::atomic<Function> wide_ = nullptr;
};

class LibraryKernel final : public CompiledKernel {
 public:
  LibraryKernel(const ScheduledKernel& kernel, const LibraryProduct& own) {
    product = own;
    std::vector<Access> accesses = kernel.operands;
    accesses.push_back(kernel.stores.at(0).access);
    for (size_t i = 0; const Access& access : accesses) {
      LibraryTensor& tensor = tensors.emplace_back(access.slot, access.offset);
      for (int axis = 0; axis < own.types[i].rank(); ++axis) {
        tensor.strides.push_back(stride_along(access.offset, axis).value());
      }
      ++i;
    }
  }

  Function function(std::span<const int64_t> /*sizes*/) const override { return nullptr; }
};

std::shared_ptr<CompiledKernel> as_library_kernel(const ScheduledKernel& kernel) {
  const auto* product = fusion::attributes_of<LibraryProduct>(kernel.as<op::Target>());
  return product ? std::make_shared<LibraryKernel>(kernel, *product) : nullptr;
}

}  // namespace

codegen::Module module_of(const ScheduledKernel& kernel, const Target& /*target*/) {
  const Indices indices(kernel);
  return generate(kernel, indices.symbols(), indices.usual_dtype()).module;
}

std::shared_ptr<CompiledKernel> compile(const ScheduledKernel& kernel, const Target& target,
                                        codegen::Receipt& receipt) {
  if (auto foreign = as_library_kernel(kernel)) return foreign;
  const auto compiled = std::make_shared<GeneratedKernel>(kernel, target);
  receipt = compiled->build();
  return compiled;
}

std::shared_ptr<CompiledKernel> reload(const ScheduledKernel& kernel, const Target& target,
                                       const codegen::Receipt& receipt) {
  if (auto foreign = as_library_kernel(kernel)) return foreign;
  const auto compiled = std::make_shared<GeneratedKernel>(kernel, target);
  return compiled->restore(receipt) ? compiled : nullptr;
}

}  // namespace vitrify::cuda

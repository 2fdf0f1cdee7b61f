#include "trial.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "../no_cache.h"
#include "amx_emulator.h"
#include "base/error.h"
#include "guarded_call.h"

namespace vitrify {
namespace {

using reference::Array;

/// Relative to the largest magnitude in the graph.
constexpr double tolerance = 5e-5;

template <typename Visit>
void with_element(DType dtype, void* data, const Visit& visit) {
  switch (dtype) {
    case DType::F32: return visit(static_cast<float*>(data));
    case DType::F64: return visit(static_cast<double*>(data));
    case DType::I64: return visit(static_cast<int64_t*>(data));
    case DType::I32: return visit(static_cast<int32_t*>(data));
    case DType::I8: return visit(static_cast<int8_t*>(data));
    case DType::U8: return visit(static_cast<uint8_t*>(data));
    default: fail(ErrorKind::Unsupported, "a trial cannot hold {}", name(dtype));
  }
}

/// Calls `visit` on each element of a tensor, in row-major order.
template <typename Visit>
void for_each_element(DType dtype, void* data, const Integers& shape, const Integers& strides,
                      const Visit& visit) {
  with_element(dtype, data, [&](auto* elements) {
    reference::for_each_index(shape, [&](const Integers& index) {
      visit(elements[std::inner_product(index.begin(), index.end(), strides.begin(), 0L)]);
    });
  });
}

bool same_bits(const std::vector<double>& a, const std::vector<double>& b) {
  return a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(double)) == 0;
}

}  // namespace

std::vector<NamedTarget> runnable_targets() {
  std::vector<NamedTarget> targets;
  const cpu::Isa host = cpu::host_target().isa;
  for (cpu::Isa isa : cpu::known_isas()) {
    std::string name(isa.name);
    const bool has_tiles =
        std::ranges::count(isa.instructions, cpu::Unit::Tiles, &cpu::MatrixInstruction::unit) > 0;
    if (has_tiles && host.architecture != isa.architecture) continue;
    if (!cpu::host_supports(isa)) {
      static const std::string with_amx = std::string(host.llvm_features) + ",+amx-int8,+amx-bf16";
      if (has_tiles) emulate_amx();
      name = "like_" + name;
      isa.name = host.name;
      isa.architecture = host.architecture;
      isa.llvm_cpu = host.llvm_cpu;
      isa.llvm_features = has_tiles ? with_amx : host.llvm_features;
      isa.needs = host.needs;
      isa.has_fma = host.has_fma;
      isa.emulates_dots = true;
    }
    targets.push_back({name, cpu::Target{isa}});
  }
  return targets;
}

std::vector<NamedTarget> float_targets() {
  std::vector<NamedTarget> targets = runnable_targets();
  const auto tile = [](const NamedTarget& each) {
    return std::pair(each.target.isa.vector_bytes, each.target.isa.tile_vectors);
  };
  targets.erase(std::ranges::unique(targets, {}, tile).begin(), targets.end());
  return targets;
}

Trial::Trial(const Graph& graph, Integers sizes, const Edit& edit)
    : graph_(graph), sizes_(std::move(sizes)) {
  std::minstd_rand random;  // NOLINT(cert-msc*): the same data each time
  std::vector<Array> inputs;
  for (const Input& input : graph.inputs()) {
    Array& array = inputs.emplace_back(reference::evaluate(graph.shape(input.value), sizes_));
    array.elements.resize(reference::count_elements(array.shape));
    const bool is_real = is_float(graph.dtype(input.value));
    for (double& element : array.elements) {
      element = static_cast<double>(random() % (is_real ? 2049 : 3));
      if (is_real) element = element / 1024 - 1;
    }
  }
  if (edit) edit(inputs);
  values_ = reference::interpret(graph, sizes_, inputs);
  for (const Value value : graph.values()) {
    // Codes are exact, however large.
    if (size_in_bytes(graph.dtype(value)) == 1) continue;
    for (const double element : values_[value.index].elements) {
      is_finite_ &= std::isfinite(element);
      if (std::isfinite(element) && std::abs(element) > largest_) largest_ = std::abs(element);
    }
  }
}

std::vector<std::vector<double>> Trial::run(const runtime::Program& program, int threads,
                                            std::optional<GuardPage> internal_guard) const {
  const GuardedCall call(graph_, sizes_, internal_guard.value_or(GuardPage::After));
  const auto visit_elements = [&](const auto& port, std::span<std::byte> memory,
                                  const auto& visit) {
    for_each_element(graph_.dtype(port.value), memory.data(), values_[port.value.index].shape,
                     reference::evaluate(port.strides, sizes_), visit);
  };
  const auto read = [&](const auto& port, std::span<std::byte> memory) {
    std::vector<double> elements;
    visit_elements(port, memory, [&](auto from) { elements.push_back(static_cast<double>(from)); });
    return elements;
  };
  for (size_t i = 0; const Input& input : graph_.inputs()) {
    const double* next = values_[input.value.index].elements.data();
    visit_elements(input, call.inputs[i++],
                   [&]<typename T>(T& to) { to = static_cast<T>(*next++); });
  }

  if (internal_guard) {
    const cpu::GuardPageAllocator allocator = guard_internals(*internal_guard);
    call.run(program, threads);
  } else {
    // A read of what no step wrote must not find the answer that an earlier run left.
    constexpr size_t poisoned = 4 << 20;
    std::memset(cpu::working_memory(poisoned), 0xff, poisoned);
    call.run(program, threads);
  }

  for (int i = 0; i < std::ssize(call.inputs); ++i) {
    if (std::ranges::count(graph_.outputs(), i, &Output::overwrites) > 0) continue;
    const Input& input = graph_.inputs()[i];
    expect(same_bits(read(input, call.inputs[i]), values_[input.value.index].elements),
           "an input is left alone");
  }
  std::vector<std::vector<double>> results;
  for (const Output& output : graph_.outputs()) {
    results.push_back(read(output, call.outputs[results.size()]));
  }
  return results;
}

testing::AssertionResult Trial::passes(const runtime::Program& program) const {
  const std::string where = "with the sizes " + to_string(Shape(sizes_.begin(), sizes_.end()));
  const std::vector<std::vector<double>> results = run(program, 1, GuardPage::After);
  for (size_t output = 0; output < results.size(); ++output) {
    const Array& answer = values_[graph_.outputs()[output].value.index];
    const bool is_real = is_float(graph_.dtype(graph_.outputs()[output].value));
    for (size_t i = 0; i < answer.elements.size(); ++i) {
      const double ours = results[output][i];
      const double right = answer.elements[i];
      if (ours == right ||
          (is_real && std::abs(ours - right) <= allowed_error_.value_or(tolerance * largest_)))
        continue;
      if (std::isnan(ours) && std::isnan(right)) continue;
      return testing::AssertionFailure() << where << ", element " << i << " of output " << output
                                         << " is " << ours << ", not " << right;
    }
  }
  using Setting = std::pair<int, std::optional<GuardPage>>;
  for (const auto& [threads, guard] : {Setting{2, GuardPage::Before}, Setting{5, std::nullopt}}) {
    if (!std::ranges::equal(results, run(program, threads, guard), same_bits)) {
      return testing::AssertionFailure() << where << ", " << threads << " threads give other bits";
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace vitrify

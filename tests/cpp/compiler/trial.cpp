#include "trial.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>

#include "base/error.h"

namespace vitrify {
namespace {

using reference::Array;

/// Relative to the largest magnitude in the graph.
constexpr double tolerance = 5e-5;

/// Keeps the tests out of the user's cache, as no folder can be made under a device.
const bool has_no_cache = setenv("VITRIFY_CACHE_DIR", "/dev/null", 1) == 0;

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

/// A tensor between two pages that may not be touched. What has not been written is NaN.
class GuardedTensor {
 public:
  GuardedTensor(DType dtype, const Integers& shape, const Integers& strides, bool at_end)
      : dtype_(dtype) {
    size_t bytes = 0;
    reference::for_each_index(shape, [&](const Integers& index) {
      offsets_.push_back(std::inner_product(index.begin(), index.end(), strides.begin(), 0L));
      bytes = std::max<size_t>(bytes, (offsets_.back() + 1) * size_in_bytes(dtype));
    });
    const size_t page = sysconf(_SC_PAGESIZE);
    const size_t room = (bytes + page - 1) / page * page;
    size_ = room + 2 * page;
    mapping_ = mmap(nullptr, size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    std::byte* start = static_cast<std::byte*>(mapping_) + page;
    expect(mprotect(start, room, PROT_READ | PROT_WRITE) == 0, "a test gets its memory");
    std::memset(start, 0xff, room);
    data_ = at_end ? start + room - bytes : start;
  }
  GuardedTensor(const GuardedTensor&) = delete;
  GuardedTensor& operator=(const GuardedTensor&) = delete;
  ~GuardedTensor() {
    runtime::forget_weights(mapping_, size_);
    munmap(mapping_, size_);
  }

  void* data() const { return data_; }

  void write(const std::vector<double>& elements) {
    with_element(dtype_, data_, [&]<typename T>(T* to) {
      for (size_t i = 0; i < offsets_.size(); ++i) to[offsets_[i]] = static_cast<T>(elements[i]);
    });
  }

  std::vector<double> read() const {
    std::vector<double> elements;
    with_element(dtype_, data_, [&](const auto* from) {
      for (const int64_t offset : offsets_) elements.push_back(static_cast<double>(from[offset]));
    });
    return elements;
  }

 private:
  DType dtype_;
  std::vector<int64_t> offsets_;
  void* mapping_;
  size_t size_;
  void* data_;
};

bool same_bits(const std::vector<double>& a, const std::vector<double>& b) {
  return a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(double)) == 0;
}

}  // namespace

std::vector<NamedTarget> runnable_targets() {
  std::vector<NamedTarget> targets;
  const Isa host = host_target().isa;
  for (Isa isa : known_isas()) {
    std::string name(isa.name);
    if (!host_supports(isa)) {
      name = "like_" + name;
      isa.name = host.name;
      isa.architecture = host.architecture;
      isa.llvm_cpu = host.llvm_cpu;
      isa.llvm_features = host.llvm_features;
      isa.has_fma = host.has_fma;
      isa.emulates_dots = true;
    }
    targets.push_back({name, Target{isa}});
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

std::vector<std::vector<double>> Trial::run(const runtime::Program& program, int threads) const {
  std::deque<GuardedTensor> tensors;
  const auto allocate = [&](Value value, const Shape& strides) -> GuardedTensor& {
    return tensors.emplace_back(graph_.dtype(value), values_[value.index].shape,
                                reference::evaluate(strides, sizes_), threads != 2);
  };
  std::vector<void*> outputs;
  for (const Output& output : graph_.outputs()) {
    outputs.push_back(allocate(output.value, output.strides).data());
  }
  std::vector<runtime::Argument> inputs;
  for (const Input& input : graph_.inputs()) {
    GuardedTensor& tensor = allocate(input.value, input.strides);
    tensor.write(values_[input.value.index].elements);
    inputs.push_back({tensor.data()});
  }
  // A read of what no step wrote must not find the answer that an earlier run left.
  constexpr size_t poisoned = 4 << 20;
  std::memset(runtime::working_memory(poisoned), 0xff, poisoned);
  program.run({sizes_, inputs, outputs, threads});

  std::vector<std::vector<double>> results;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::optional<int> input = graph_.outputs()[i].overwrites;
    results.push_back(tensors[input ? outputs.size() + *input : i].read());
  }
  for (int i = 0; i < std::ssize(inputs); ++i) {
    if (std::ranges::count(graph_.outputs(), i, &Output::overwrites) > 0) continue;
    const Array& given = values_[graph_.inputs()[i].value.index];
    expect(same_bits(tensors[outputs.size() + i].read(), given.elements), "an input is left alone");
  }
  return results;
}

testing::AssertionResult Trial::passes(const runtime::Program& program) const {
  const std::string where = "with the sizes " + to_string(Shape(sizes_.begin(), sizes_.end()));
  const std::vector<std::vector<double>> results = run(program, 1);
  for (size_t output = 0; output < results.size(); ++output) {
    const Array& answer = values_[graph_.outputs()[output].value.index];
    const bool is_real = is_float(graph_.dtype(graph_.outputs()[output].value));
    for (size_t i = 0; i < answer.elements.size(); ++i) {
      const double ours = results[output][i];
      const double right = answer.elements[i];
      if (ours == right || (is_real && std::abs(ours - right) <= tolerance * largest_)) continue;
      if (std::isnan(ours) && std::isnan(right)) continue;
      return testing::AssertionFailure() << where << ", element " << i << " of output " << output
                                         << " is " << ours << ", not " << right;
    }
  }
  for (const int threads : {2, 5}) {
    if (!std::ranges::equal(results, run(program, threads), same_bits)) {
      return testing::AssertionFailure() << where << ", " << threads << " threads give other bits";
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace vitrify

#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <functional>
#include <vector>

#include "codegen/arithmetic.h"
#include "cpu/device/loader.h"
#include "cpu/emit/builder.h"

namespace vitrify::cpu {
// The graph's `Value` is another, so these tests name none of its headers.
using codegen::Module;
using codegen::Odds;
using codegen::Operand;
using codegen::Pointer;
using codegen::Value;
using codegen::Values;
}  // namespace vitrify::cpu

/// What tests need to build and run a kernel.
namespace vitrify::cpu::harness {

using Emit = std::function<void(Builder&)>;

inline Module build(const Isa& isa, const Emit& emit) {
  Builder builder(Target{isa});
  emit(builder);
  return builder.finish();
}

inline const Isa& isa_named(std::string_view name) {
  for (const Isa& isa : known_isas()) {
    if (isa.name == name) return isa;
  }
  throw std::invalid_argument("no such instruction set");
}

inline std::vector<Isa> runnable_isas() {
  std::vector<Isa> isas;
  for (const Isa& isa : known_isas()) {
    if (host_supports(isa)) isas.push_back(isa);
  }
  return isas;
}

/// Sets an environment variable, or with null removes it, for as long as this lives.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    set(value);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { set(old_ ? old_->c_str() : nullptr); }

 private:
  void set(const char* value) { value != nullptr ? setenv(name_, value, 1) : unsetenv(name_); }

  const char* name_;
  std::optional<std::string> old_;
};

class Runnable {
 public:
  /// Compiles afresh, since no folder can be made for a cache under a device.
  Runnable(const Isa& isa, const Emit& emit) {
    const ScopedVariable no_cache("VITRIFY_CACHE_DIR", "/dev/null");
    code_ = load(build(isa, emit)).code;
  }

  /// Gives the error word.
  uint32_t operator()(const std::vector<void*>& buffers, const std::vector<int64_t>& sizes = {},
                      int64_t task = 0, void* scratch = nullptr) const {
    uint32_t faults = 0;
    code_->function(buffers.data(), sizes.data(), task, scratch, &faults, 0);
    return faults;
  }

 private:
  std::shared_ptr<const Code> code_;
};

/// A suite that runs under each instruction set that this processor has.
class OnEachIsa : public testing::TestWithParam<Isa> {
 protected:
  static int lanes() { return Target{GetParam()}.loop_lanes(); }
  static Runnable compile(const Emit& emit) { return {GetParam(), emit}; }
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a class.
#define VITRIFY_ON_EACH_ISA(Suite)                                                    \
  class Suite : public cpu::harness::OnEachIsa {};                                    \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(cpu::harness::runnable_isas()), \
                           [](const auto& test) { return std::string(test.param.name); })
// NOLINTEND(bugprone-macro-parentheses)

inline int occurrences(std::string_view text, std::string_view word) {
  int count = 0;
  for (size_t at = text.find(word); at != std::string_view::npos; at = text.find(word, at + 1)) {
    ++count;
  }
  return count;
}

inline constexpr std::array all_dtypes{DType::Bool, DType::U8,  DType::I8,  DType::I16,
                                       DType::I32,  DType::I64, DType::F16, DType::BF16,
                                       DType::F32,  DType::F64};

}  // namespace vitrify::cpu::harness

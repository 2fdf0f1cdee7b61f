#pragma once

#include <map>
#include <string>

#include "compiler/compile.h"
#include "plan/plan.h"
#include "runtime/executable.h"

namespace vitrify {

/// The machine code for all the plans of one compilation. Kernels that print alike are built once.
class Routines {
 public:
  /// The plan must outlive `build`.
  void request(const plan::Plan& plan);
  /// Generates and loads each distinct kernel.
  void build(const Target& target, const CompileOptions& options);
  /// The code for a kernel of a plan that was requested.
  runtime::Routine of(const plan::Kernel& kernel) const;

  int distinct() const { return static_cast<int>(entries_.size()); }
  /// How many no cache held.
  int compiled() const;

 private:
  struct Entry {
    const plan::Kernel* kernel;
    runtime::Routine routine;
    jit::Origin origin = jit::Origin::Process;
    std::string assembly;
  };

  std::map<std::string, Entry> entries_;
  std::map<const plan::Kernel*, const Entry*> entry_of_;
};

}  // namespace vitrify

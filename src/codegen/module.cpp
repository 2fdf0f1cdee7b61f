#include "codegen/module.h"

#include <llvm/Analysis/TargetTransformInfo.h>
#include <llvm/Bitcode/BitcodeWriter.h>
#include <llvm/Config/llvm-config.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Support/CommandLine.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/Transforms/Scalar.h>
#include <llvm/Transforms/Utils/Cloning.h>

#include <mutex>
#include <new>
#include <type_traits>

#include "base/error.h"
#include "codegen/backend.h"
#include "codegen/state.h"

namespace vitrify::codegen {
namespace {

/// Part of the key of cached code. Raise it whenever this file would make other code of the same
/// IR.
constexpr int pipeline_version = 3;

/// How LLVM's functions take a triple.
using TripleName = std::conditional_t<LLVM_VERSION_MAJOR >= 21, llvm::Triple, std::string>;

void start_llvm() {
#ifdef VITRIFY_LLVM_X86
  LLVMInitializeX86TargetInfo();
  LLVMInitializeX86Target();
  LLVMInitializeX86TargetMC();
  LLVMInitializeX86AsmPrinter();
#endif
#ifdef VITRIFY_LLVM_AARCH64
  LLVMInitializeAArch64TargetInfo();
  LLVMInitializeAArch64Target();
  LLVMInitializeAArch64TargetMC();
  LLVMInitializeAArch64AsmPrinter();
#endif
#ifdef VITRIFY_LLVM_NVPTX
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
#endif
  const auto set_option = [](const char* name, const char* value) {
    if (llvm::cl::Option* option = llvm::cl::getRegisteredOptions().lookup(name)) {
      option->addOccurrence(0, option->ArgStr, value);
    }
  };
  // Strength reduction takes more than half of the compile time, and gains nothing on loops whose
  // addresses are already a base, an index and a constant.
  set_option("disable-lsr", "true");
  // It would regroup a tile's integer sums, whose parts then need more registers than there are.
  set_option("x86-machine-combiner", "false");
  // LLVM would end the process. Unwinding through it leaks what its frames held, but lets the
  // caller fall back. This copy of LLVM is private, so the handler is nobody else's.
  llvm::install_fatal_error_handler([](void*, const char* reason, bool) {
    fail(ErrorKind::Internal, "internal error: LLVM failed: {}", reason);
  });
  llvm::install_bad_alloc_error_handler([](void*, const char*, bool) { throw std::bad_alloc(); });
}

std::string describe(const Machine& target) {
  return fmt::format("{} {} {}{}{}", target.name, target.llvm_cpu, target.llvm_features,
                     target.directives, target.starts_early ? " early" : "");
}

std::unique_ptr<llvm::TargetMachine> make_machine(const Machine& target) {
  const TripleName triple{std::string(target.triple)};
  std::string error;
  const llvm::Target* back_end = llvm::TargetRegistry::lookupTarget(triple, error);
  if (back_end == nullptr) {
    fail(ErrorKind::Unsupported, "this build's LLVM cannot generate {}: {}", target.name, error);
  }
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
  return std::unique_ptr<llvm::TargetMachine>(back_end->createTargetMachine(
      triple, target.llvm_cpu, target.llvm_features, options, llvm::Reloc::PIC_,
      llvm::CodeModel::Small, llvm::CodeGenOptLevel::Default));
}

/// A machine is slow to set up and cannot be shared, so each thread keeps its own.
llvm::TargetMachine& machine_for(const Machine& target) {
  thread_local std::map<std::string, std::unique_ptr<llvm::TargetMachine>> machines;
  std::unique_ptr<llvm::TargetMachine>& machine = machines[describe(target)];
  if (machine == nullptr) machine = make_machine(target);
  return *machine;
}

/// An invariant load becomes `ld.global.nc`, which ptxas may move to before the kernel's wait.
class ForgetInvariance final : public llvm::FunctionPass {
 public:
  ForgetInvariance() : FunctionPass(identity_) {}

  bool runOnFunction(llvm::Function& function) override {
    for (llvm::Instruction& each : llvm::instructions(function))
      each.setMetadata(llvm::LLVMContext::MD_invariant_load, nullptr);
    return true;
  }

 private:
  static inline char identity_ = 0;
};

/// Rewrites `module` on the way.
std::string generate(llvm::Module& module, const Machine& target, llvm::CodeGenFileType kind) {
  llvm::TargetMachine& machine = machine_for(target);
  module.setTargetTriple(TripleName(machine.getTargetTriple().str()));
  module.setDataLayout(machine.createDataLayout());

  llvm::SmallString<0> output;
  llvm::raw_svector_ostream stream(output);
  {
    // Kernels arrive vectorised and unrolled. They rely on LLVM only to share and to hoist what
    // their generators repeat, and to drop what they did not use.
    llvm::legacy::PassManager passes;
    passes.add(llvm::createTargetTransformInfoWrapperPass(machine.getTargetIRAnalysis()));
    passes.add(llvm::createEarlyCSEPass());
    passes.add(llvm::createDeadCodeEliminationPass());
    passes.add(llvm::createLICMPass());
    if (target.starts_early) passes.add(new ForgetInvariance);  // The manager owns it.
    const bool refused = machine.addPassesToEmitFile(passes, stream, nullptr, kind);
    expect(!refused, "LLVM's back end writes objects and assembly");
    passes.run(module);
  }
  std::string text(output);
  if (!target.directives.empty()) text.replace(0, text.find(".address_size"), target.directives);
  return text;
}

}  // namespace

void initialize_llvm() {
  static std::once_flag once;
  std::call_once(once, start_llvm);
}

Module::Module(std::unique_ptr<State> state) : state_(std::move(state)) {}
Module::Module(Module&&) noexcept = default;
Module& Module::operator=(Module&&) noexcept = default;
Module::~Module() = default;

std::string Module::llvm_ir() const {
  std::string text;
  llvm::raw_string_ostream stream(text);
  state_->module.print(stream, nullptr);
  return text;
}

std::string Module::assembly() const {
  return generate(*llvm::CloneModule(state_->module), state_->machine,
                  llvm::CodeGenFileType::AssemblyFile);
}

const Machine& Module::machine() const { return state_->machine; }

Digest fingerprint(const Module& module) {
  llvm::SmallVector<char, 0> bytes;
  {
    llvm::BitcodeWriter writer(bytes);
    writer.writeModule(module.state().module);
    writer.writeStrtab();
  }
  const std::string setting =
      fmt::format("{} {} {}", describe(module.machine()), LLVM_VERSION_STRING, pipeline_version);
  bytes.append(setting.begin(), setting.end());
  return digest({bytes.data(), bytes.size()});
}

std::string compile(Module module) {  // NOLINT(performance-unnecessary-value-param): it is spent
  return generate(module.state().module, module.machine(), llvm::CodeGenFileType::ObjectFile);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): it is spent
std::string compile_to_assembly(Module module) {
  return generate(module.state().module, module.machine(), llvm::CodeGenFileType::AssemblyFile);
}

}  // namespace vitrify::codegen

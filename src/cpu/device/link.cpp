#include <llvm/ExecutionEngine/RuntimeDyld.h>
#include <llvm/Object/ObjectFile.h>
#include <sys/mman.h>

#include <cerrno>
#include <new>

#include "base/error.h"
#include "codegen/backend.h"
#include "cpu/device/loader.h"
#include "cpu/device/symbols.h"

namespace vitrify::cpu {
namespace {

/// One mapping that holds all of a kernel's sections. A kernel has no variables, so once it is
/// linked the whole is executable and none of it writable.
class Image final : public llvm::RuntimeDyld::MemoryManager {
 public:
  Image() = default;
  Image(const Image&) = delete;
  Image& operator=(const Image&) = delete;
  ~Image() override {
    if (start_ != nullptr) munmap(start_, size_);
  }

  Code code{};

  bool needsToReserveAllocationSpace() override { return true; }

  void reserveAllocationSpace(uintptr_t code_size, llvm::Align code_alignment,
                              uintptr_t constants_size, llvm::Align constants_alignment,
                              uintptr_t tables_size, llvm::Align tables_alignment) override {
    // Sections come in any order, so each may need padding for the strictest.
    const size_t sections = code_size + constants_size + tables_size;
    size_ = 2 * sections + code_alignment.value() + constants_alignment.value() +
            tables_alignment.value();
    void* start = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    start_ = static_cast<uint8_t*>(start);
  }

  uint8_t* allocateCodeSection(uintptr_t size, unsigned alignment, unsigned /*id*/,
                               llvm::StringRef /*name*/) override {
    return take(size, alignment);
  }

  uint8_t* allocateDataSection(uintptr_t size, unsigned alignment, unsigned /*id*/,
                               llvm::StringRef /*name*/, bool /*read_only*/) override {
    return take(size, alignment);
  }

  // Nothing unwinds through a kernel.
  void registerEHFrames(uint8_t* /*frames*/, uint64_t /*address*/, size_t /*size*/) override {}
  void deregisterEHFrames() override {}

  /// True on failure, as LLVM has it.
  bool finalizeMemory(std::string* /*message*/) override {
    if (mprotect(start_, size_, PROT_READ | PROT_EXEC) != 0) return true;
    auto* bytes = reinterpret_cast<char*>(start_);
    __builtin___clear_cache(bytes, bytes + used_);
    return false;
  }

 private:
  uint8_t* take(size_t size, unsigned alignment) {
    const size_t offset = llvm::alignTo(used_, std::max(alignment, 1U));
    used_ = offset + size;
    return used_ <= size_ ? start_ + offset : nullptr;
  }

  uint8_t* start_ = nullptr;
  size_t size_ = 0;
  size_t used_ = 0;
};

class Resolver final : public llvm::LegacyJITSymbolResolver {
 public:
  llvm::JITSymbol findSymbolInLogicalDylib(const std::string& /*name*/) override { return nullptr; }

  llvm::JITSymbol findSymbol(const std::string& name) override {
    void* address = find_symbol(name);
    if (address == nullptr) return nullptr;
    return {reinterpret_cast<uintptr_t>(address), llvm::JITSymbolFlags::Exported};
  }
};

[[noreturn]] void fail_to_link(const std::string& reason) {
  fail(ErrorKind::Internal, "internal error: a kernel does not link: {}", reason);
}

}  // namespace

std::shared_ptr<const Code> link_object(std::string_view object) {
  auto file = llvm::object::ObjectFile::createObjectFile(llvm::MemoryBufferRef(object, ""));
  if (!file) fail_to_link(llvm::toString(file.takeError()));

  const auto image = std::make_shared<Image>();
  Resolver resolver;
  llvm::RuntimeDyld linker(*image, resolver);
  linker.loadObject(**file);
  if (!linker.hasError()) linker.resolveRelocations();
  if (linker.hasError()) fail_to_link(linker.getErrorString().str());

  void* entry = linker.getSymbolLocalAddress(codegen::kernel_symbol);
  if (entry == nullptr) fail_to_link("it has no entry point");
  if (image->finalizeMemory(nullptr)) {
    if (errno == ENOMEM) throw std::bad_alloc();
    fail(ErrorKind::Unsupported, "the system does not let this process make memory executable");
  }
  image->code.function = reinterpret_cast<KernelFunction>(entry);
  return {image, &image->code};
}

}  // namespace vitrify::cpu

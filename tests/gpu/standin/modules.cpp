#include "modules.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>

#include "memory.h"

namespace standin {

struct Function {
  int device;
  ptx::Kernel kernel;
  uint32_t most_dynamic_bytes;
};

struct Module {
  int device;
  std::vector<Function> functions;
};

namespace {

constexpr size_t remembered_launches = 4096;
constexpr uint32_t most_parameter_bytes = 4096;

// Modules are never unloaded.
template <class Handle>
std::set<const Handle*>& handles() {
  static auto* known = new std::set<const Handle*>;
  return *known;
}

template <class Handle>
void check_handle(const Handle* handle, int device) {
  if (!handles<Handle>().contains(handle)) refuse(invalid_handle, "no such module or function");
  if (handle->device != device) refuse(invalid_handle, "the module belongs to another context");
}

void save(std::string_view text) {
  const char* folder = std::getenv("STANDIN_MODULES");
  if (!folder) return;
  char name[32];
  std::snprintf(name, sizeof name, "/%016zx.ptx", std::hash<std::string_view>()(text));
  const std::string path = folder + std::string(name), draft = path + std::to_string(getpid());
  mkdir(folder, 0777);
  std::FILE* file = std::fopen(draft.c_str(), "w");
  const bool written = file && std::fwrite(text.data(), 1, text.size(), file) == text.size();
  if (!file || std::fclose(file) != 0 || !written ||
      std::rename(draft.c_str(), path.c_str()) != 0) {
    refuse(invalid_value, "cannot write " + path);
  }
}

void check_shape(const Function& function, const ptx::Extent& grid, const ptx::Extent& block,
                 uint32_t shared_bytes) {
  constexpr ptx::Extent most_blocks = {0x7fffffff, 65535, 65535}, most_threads = {1024, 1024, 64};
  for (size_t axis = 0; axis < 3; ++axis) {
    if (grid[axis] == 0 || grid[axis] > most_blocks[axis]) {
      refuse(invalid_value, "the grid is empty or too large");
    }
    if (block[axis] == 0 || block[axis] > most_threads[axis]) {
      refuse(invalid_value, "the block is empty or too large");
    }
  }
  const uint32_t threads = block[0] * block[1] * block[2];
  const ptx::Kernel& kernel = function.kernel;
  if (threads > std::min(kernel.most_threads, most_threads[0]) ||
      (kernel.required_threads && threads != kernel.required_threads)) {
    refuse(invalid_value, "the kernel does not allow " + std::to_string(threads) + " threads");
  }
  if (shared_bytes > function.most_dynamic_bytes) {
    refuse(invalid_value, "the kernel is allowed " + std::to_string(function.most_dynamic_bytes) +
                              " bytes of dynamic shared memory, not " +
                              std::to_string(shared_bytes));
  }
}

}  // namespace

Module* load_module(std::string_view text) {
  const int device = use_device();
  check_health(device);
  save(text);
  ptx::Module loaded;
  try {
    loaded = ptx::load(text);
  } catch (const ptx::Fault& fault) {
    refuse(invalid_ptx, fault.what());
  }
  // CUDA 11.0 brought PTX 7.0, and the two numbers have kept close step since.
  if (loaded.version > (driver_version() / 1000 - 4) * 10 + driver_version() % 1000 / 10) {
    refuse(unsupported_ptx_version, "the PTX is newer than the driver");
  }
  const int capability = card().major * 10 + card().minor;
  const bool is_specific =
      text.find(".target sm_" + std::to_string(loaded.target) + "a") != std::string_view::npos;
  if (is_specific ? loaded.target != capability : loaded.target > capability) {
    refuse(invalid_ptx, "the card cannot run the module's target");
  }
  auto module = std::make_unique<Module>(Module{device, {}});
  for (const ptx::Kernel& kernel : loaded.kernels) {
    if (kernel.static_shared_bytes > default_shared_bytes ||
        kernel.parameter_bytes > most_parameter_bytes) {
      refuse(invalid_ptx,
             kernel.name + " has too much static shared memory or too many parameters");
    }
    module->functions.push_back(
        {device, kernel, default_shared_bytes - kernel.static_shared_bytes});
  }
  for (const Function& function : module->functions) handles<Function>().insert(&function);
  handles<Module>().insert(module.get());
  return module.release();
}

Function* find_function(const Module* module, std::string_view name) {
  check_handle(module, use_device());
  for (const Function& function : module->functions) {
    if (function.kernel.name == name) return const_cast<Function*>(&function);
  }
  refuse(not_found, "the module has no kernel " + std::string(name));
}

void allow_shared_bytes(Function* function, int bytes) {
  check_handle(function, use_device());
  if (bytes < 0 || bytes + function->kernel.static_shared_bytes > card().most_shared_bytes) {
    refuse(invalid_value, "the card does not have that much shared memory");
  }
  function->most_dynamic_bytes = bytes;
}

bool starts_early(const Function& function) { return function.kernel.starts_early; }

Work bind_kernel(Function* function, const ptx::Extent& grid, const ptx::Extent& block,
                 uint32_t shared_bytes, void** arguments) {
  check_handle(function, use_device());
  check_shape(*function, grid, block, shared_bytes);
  const ptx::Kernel& kernel = function->kernel;
  if (!arguments && !kernel.parameters.empty()) refuse(invalid_value, "there are no arguments");
  ptx::Launch request{grid, block, shared_bytes, std::vector<uint8_t>(kernel.parameter_bytes)};
  for (const auto& [offset, size] : kernel.parameters) {
    std::memcpy(request.parameters.data() + offset, *arguments++, size);
  }
  return [function, request = std::move(request)] {
    if (state().skips_kernels) return;
    if (state().surveys && state().surveyed.contains(function)) return;
    ptx::run(function->kernel, request, DeviceMemory(function->device), state().options,
             state().surveys ? state().surveyed[function] : state().counters.kernels);
  };
}

void launch(Function* function, const ptx::Extent& grid, const ptx::Extent& block,
            uint32_t shared_bytes, const Stream* handle, void** arguments) {
  Stream& stream = stream_for_work(handle);
  enqueue(stream, bind_kernel(function, grid, block, shared_bytes, arguments));
  ++state().counters.launches;
  LaunchRecord record{reinterpret_cast<uint64_t>(handle),
                      reinterpret_cast<uint64_t>(function),
                      stream.device,
                      shared_bytes,
                      grid,
                      block};
  function->kernel.name.copy(record.kernel, sizeof record.kernel - 1);
  for (const auto& [offset, size] : function->kernel.parameters) {
    if (size == sizeof record.maps[0] && record.map_count < std::size(record.maps))
      std::memcpy(record.maps[record.map_count++], *arguments, size);
    if (size == sizeof(uint64_t) && offset < sizeof record.slots)
      std::memcpy(&record.slots[offset / size], *arguments, size);
    ++arguments;
  }
  state().launches.push_back(record);
  if (state().launches.size() > remembered_launches) state().launches.pop_front();
}

}  // namespace standin

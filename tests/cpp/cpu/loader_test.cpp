#include <filesystem>
#include <fstream>
#include <thread>

#include "../base/children.h"
#include "../base/scratch_folder.h"
#include "base/error.h"
#include "base/fork.h"
#include "harness.h"

namespace vitrify::cpu {
namespace {

using namespace harness;
namespace fs = std::filesystem;

/// Needs code, constants and a symbol from outside.
Module power_of(double base, const Isa& isa = host_target().isa) {
  return build(isa, [&](Builder& b) {
    const Value power = codegen::call_libm(
        "pow", {b.constant(Scalar::real(DType::F64, base)), convert(b.task(), DType::F64)});
    b.store(b.buffer(0, DType::F64, false), power);
  });
}

double square(const Loaded& loaded) {
  double result = 0;
  void* buffer = &result;
  loaded.code->function(&buffer, nullptr, 2, nullptr, nullptr, 0);
  return result;
}

class Engine : public testing::Test {
 protected:
  std::vector<fs::path> entries() const {
    std::vector<fs::path> found;
    for (const fs::directory_entry& each : fs::recursive_directory_iterator(root / "kernels")) {
      if (each.is_regular_file()) found.push_back(each);
    }
    return found;
  }

  ScratchFolder scratch;
  fs::path root = scratch.path;
  ScopedVariable cache{"VITRIFY_CACHE_DIR", root.c_str()};
};

TEST_F(Engine, ReusesCodeFromTheProcessAndThenFromDisk) {
  {
    const Loaded first = load(power_of(3));
    const Loaded second = load(power_of(3));
    EXPECT_EQ(first.origin, Origin::Compiled);
    EXPECT_EQ(second.origin, Origin::Process);
    EXPECT_EQ(first.code, second.code);
  }
  const Loaded third = load(power_of(3));
  EXPECT_EQ(third.origin, Origin::Disk);
  EXPECT_EQ(square(third), 9);
  EXPECT_EQ(entries().size(), 1U);
  EXPECT_EQ(fs::status(root / "kernels").permissions(), fs::perms::owner_all);
}

TEST_F(Engine, KeysCodeByItsIrAndItsTarget) {
  for (const Isa& isa : runnable_isas()) {
    EXPECT_EQ(load(power_of(3, isa)).origin, Origin::Compiled);
    EXPECT_EQ(square(load(power_of(4, isa))), 16);
  }
  EXPECT_EQ(entries().size(), 2 * runnable_isas().size());
}

TEST_F(Engine, RefusesCodeThatThisProcessorCannotRun) {
  for (const Isa& isa : known_isas()) {
    if (host_supports(isa)) continue;
    EXPECT_THROW(load(power_of(3, isa)), Error);
  }
}

TEST_F(Engine, ReplacesDamagedEntries) {
  load(power_of(4));
  fs::rename(entries().at(0), root / "another");
  load(power_of(3));
  const fs::path entry = entries().at(0);
  const std::vector<std::function<void()>> damages{
      [&] { fs::resize_file(entry, 0); }, [&] { fs::resize_file(entry, fs::file_size(entry) / 2); },
      [&] { std::fstream(entry).seekp(100).write("damage", 6); },
      [&] { fs::rename(root / "another", entry); }};
  for (const auto& damage : damages) {
    damage();
    EXPECT_EQ(load(power_of(3)).origin, Origin::Compiled);
    const Loaded mended = load(power_of(3));
    EXPECT_EQ(mended.origin, Origin::Disk);
    EXPECT_EQ(square(mended), 9);
  }
}

TEST_F(Engine, IgnoresACacheThatOthersCanWriteTo) {
  load(power_of(3));
  fs::permissions(root / "kernels", fs::perms::all);
  EXPECT_EQ(load(power_of(3)).origin, Origin::Compiled);
}

TEST_F(Engine, WorksWithoutACache) {
  std::ofstream(root / "kernels") << "not a folder";
  EXPECT_EQ(square(load(power_of(3))), 9);
  EXPECT_EQ(load(power_of(3)).origin, Origin::Compiled);
}

TEST_F(Engine, FindsItsCacheByTheEnvironment) {
  const ScopedVariable unset("VITRIFY_CACHE_DIR", nullptr);
  const ScopedVariable home("HOME", root.c_str());
  {
    const ScopedVariable xdg("XDG_CACHE_HOME", (root / "xdg").c_str());
    load(power_of(3));
    EXPECT_FALSE(fs::is_empty(root / "xdg/vitrify/kernels"));
    EXPECT_FALSE(fs::exists(root / ".cache"));
  }
  const ScopedVariable no_xdg("XDG_CACHE_HOME", nullptr);
  load(power_of(3));
  EXPECT_FALSE(fs::is_empty(root / ".cache/vitrify/kernels"));
}

TEST_F(Engine, LoadsOnManyThreadsAtOnce) {
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([] {
      for (int base = 0; base < 12; ++base) EXPECT_EQ(square(load(power_of(base))), base * base);
    });
  }
  threads.clear();
  EXPECT_EQ(entries().size(), 12U);
}

TEST_F(Engine, LoadsInAChildThatWasForkedWhileAnotherThreadCompiled) {
  const Loaded inherited = load(power_of(3));
  const std::jthread busy([](const std::stop_token& stop) {
    for (int base = 100; !stop.stop_requested(); ++base) {
      const ForkGuard guard;
      load(power_of(base));
    }
  });
  for (int base = 4; base < 14; ++base) {
    EXPECT_TRUE(holds_in_child(
        [&] { return square(inherited) == 9 && square(load(power_of(base))) == base * base; }));
  }
}

TEST_F(Engine, FreesCodeWithItsLastReference) {
  const auto pages_after = [](int cycles) {
    for (int cycle = 0; cycle < cycles; ++cycle) load(power_of(3));
    int64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    return pages;
  };
  // Each kernel that stayed would hold a page.
  const int64_t warm = pages_after(100);
  EXPECT_GT(warm, 0);
  EXPECT_LT(pages_after(2000) - warm, 100);
}

}  // namespace
}  // namespace vitrify::cpu

#include "base/disk_cache.h"

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>

#include "../base/children.h"
#include "../base/scratch_folder.h"
#include "base/error.h"
#include "harness.h"

namespace vitrify::disk_cache {
namespace {

using namespace std::chrono_literals;
using cpu::harness::ScopedVariable;
namespace fs = std::filesystem;

constexpr uid_t nobody = 65534;

/// Keys that differ only in `number` share a shard.
Digest key(uint64_t number, uint64_t shard = 0) { return {number, shard}; }

std::string object(uint64_t number) { return std::string(3000, 'x') + std::to_string(number); }

void make_older(const fs::path& file, std::chrono::minutes by) {
  fs::last_write_time(file, fs::last_write_time(file) - by);
}

bool limit_files_to(rlim_t bytes) {
  const rlimit none{};
  const rlimit limit{bytes, bytes};
  return setrlimit(RLIMIT_CORE, &none) == 0 && setrlimit(RLIMIT_FSIZE, &limit) == 0;
}

class DiskCache : public testing::Test, protected ScratchFolder {
 protected:
  fs::path entry(uint64_t number) const { return shard / (key(number).to_string() + ".entry"); }

  std::vector<fs::path> files() const {
    std::vector<fs::path> found;
    for (const fs::directory_entry& each : fs::recursive_directory_iterator(path)) {
      if (each.is_regular_file()) found.push_back(each);
    }
    return found;
  }

  fs::path shard = path / "kernels/00";
  ScopedVariable folder{"VITRIFY_CACHE_DIR", path.c_str()};
  /// Each shard then holds three entries.
  ScopedVariable size{"VITRIFY_CACHE_MB", "1"};
};

TEST_F(DiskCache, StaysWithinItsCapacity) {
  for (uint64_t number = 0; number < 600; ++number) insert(key(number, number), object(number));
  EXPECT_EQ(usage().entries, std::ssize(files()));
  EXPECT_LE(usage().bytes, capacity());
  EXPECT_GT(usage().bytes, capacity() / 2);

  insert(key(600), std::string(capacity(), 'x'));
  EXPECT_EQ(find(key(600)), std::nullopt);
  EXPECT_GT(usage().bytes, capacity() / 2);
}

TEST_F(DiskCache, EvictsWhatHasGoneLongestUnused) {
  for (int number = 0; number < 3; ++number) {
    insert(key(number), object(number));
    make_older(entry(number), 10h - number * 1h);
  }
  EXPECT_EQ(find(key(0)), object(0));
  insert(key(3), object(3));
  EXPECT_THAT(files(), testing::UnorderedElementsAre(entry(0), entry(2), entry(3)));
}

TEST_F(DiskCache, IsOffWithNoCapacityAndRefusesABadOne) {
  insert(key(0), object(0));
  const ScopedVariable off("VITRIFY_CACHE_MB", "0");
  insert(key(1), object(1));
  EXPECT_EQ(find(key(0)), std::nullopt);
  EXPECT_THAT(files(), testing::ElementsAre(entry(0)));
  for (const char* text : {"1GB", "-1", "1.5", "99999999999999"}) {
    const ScopedVariable bad("VITRIFY_CACHE_MB", text);
    EXPECT_THAT(capacity, testing::ThrowsMessage<Error>(testing::HasSubstr(text)));
  }
}

TEST_F(DiskCache, ManyProcessesFillAndTrimItAtOnce) {
  const auto churn = [] {
    int hits = 0;
    for (uint64_t turn = 0; turn < 300; ++turn) {
      insert(key(turn % 5), object(turn % 5));
      for (uint64_t number = 0; number < 5; ++number) {
        const std::optional<std::string> found = find(key(number));
        if (found && *found != object(number)) return false;
        hits += found ? 1 : 0;
      }
    }
    return hits > 0;
  };
  std::vector<pid_t> children;
  while (children.size() < 4) children.push_back(start_child(churn));
  for (const pid_t child : children) EXPECT_EQ(status_of(child), 0);
  EXPECT_LE(files().size(), 3U);
  EXPECT_EQ(usage().entries, std::ssize(files()));
}

TEST_F(DiskCache, AWriterThatIsKilledLeavesADraftThatIsNeverReadAndLaterRemoved) {
  const int status = status_of(start_child([] {
    // Whatever started the tests may ignore the signal, as Python does.
    if (signal(SIGXFSZ, SIG_DFL) != SIG_ERR && limit_files_to(0)) insert(key(0), object(0));
    return true;
  }));
  ASSERT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGXFSZ);
  const fs::path draft = files().at(0);
  EXPECT_EQ(find(key(0)), std::nullopt);

  insert(key(0), object(0));
  EXPECT_EQ(find(key(0)), object(0));
  EXPECT_TRUE(fs::exists(draft)) << "its writer may still be at work";
  make_older(draft, 1h);
  insert(key(1), object(1));
  EXPECT_THAT(files(), testing::UnorderedElementsAre(entry(0), entry(1)));
}

TEST_F(DiskCache, AWriteThatRunsOutOfRoomLeavesNothing) {
  insert(key(0), object(0));
  EXPECT_TRUE(holds_in_child([] {
    if (signal(SIGXFSZ, SIG_IGN) == SIG_ERR || !limit_files_to(100)) return false;
    insert(key(0), object(0));
    insert(key(1), object(1));
    return find(key(0)) == object(0) && !find(key(1));
  }));
  EXPECT_THAT(files(), testing::ElementsAre(entry(0)));
}

TEST_F(DiskCache, IsStillReadWhenItIsReadOnly) {
  // Permissions do not bind the superuser.
  if (geteuid() == 0) fs::permissions(path, fs::perms::all);
  EXPECT_TRUE(holds_in_child([&] {
    if (geteuid() == 0 && setuid(nobody) != 0) return false;
    insert(key(0), object(0));
    fs::permissions(shard, fs::perms::owner_write, fs::perm_options::remove);
    insert(key(1), object(1));
    fs::permissions(shard, fs::perms::owner_all);
    return find(key(0)) == object(0) && !find(key(1));
  }));
}

TEST_F(DiskCache, DoesNotMakeAMissingHome) {
  const ScopedVariable unset("VITRIFY_CACHE_DIR", nullptr);
  const ScopedVariable no_xdg("XDG_CACHE_HOME", nullptr);
  const fs::path missing = path / "home";
  for (const char* value : {missing.c_str(), static_cast<const char*>(nullptr)}) {
    const ScopedVariable home("HOME", value);
    insert(key(0), object(0));
    EXPECT_EQ(find(key(0)), std::nullopt);
    EXPECT_EQ(location(), std::nullopt);
  }
  EXPECT_TRUE(fs::is_empty(path));
}

TEST_F(DiskCache, ReadsNothingThatAnotherUserCouldHaveWritten) {
  insert(key(0), object(0));
  for (const fs::path& part : {path / "kernels", shard, entry(0)}) {
    EXPECT_EQ(fs::status(part).permissions() & ~fs::perms::owner_all, fs::perms::none);
    for (const fs::perms write : {fs::perms::group_write, fs::perms::others_write}) {
      fs::permissions(part, write, fs::perm_options::add);
      EXPECT_EQ(find(key(0)), std::nullopt) << part;
      fs::permissions(part, write, fs::perm_options::remove);
    }
    // Only the superuser can give a file away.
    if (geteuid() == 0 && chown(part.c_str(), nobody, -1) == 0) {
      EXPECT_EQ(find(key(0)), std::nullopt) << part;
      ASSERT_EQ(chown(part.c_str(), 0, -1), 0);
    }
    fs::rename(part, path / "moved");
    fs::create_symlink(path / "moved", part);
    EXPECT_EQ(find(key(0)), std::nullopt) << part;
    fs::remove(part);
    fs::rename(path / "moved", part);
    EXPECT_EQ(find(key(0)), object(0));
  }
}

TEST_F(DiskCache, ReplacesAPipeWithoutWaitingForIt) {
  insert(key(0), object(0));
  ASSERT_EQ(mkfifo(entry(1).c_str(), S_IRUSR | S_IWUSR), 0);
  EXPECT_EQ(find(key(1)), std::nullopt);
  insert(key(1), object(1));
  EXPECT_EQ(find(key(1)), object(1));
}

TEST_F(DiskCache, NeitherEvictsNorClearsWhatIsNotItsOwn) {
  insert(key(0), object(0));
  const std::string name = entry(9).filename();
  const std::vector<fs::path> others{
      path / name,           path / "kernels" / name,    path / "kernels/mine" / name,
      shard / "notes.entry", shard / key(9).to_string(), shard / (name + ".bak")};
  for (const fs::path& other : others) write(other, std::string(20000, 'x'));
  fs::create_directory_symlink(path / "kernels/mine", path / "kernels/01");
  for (int number = 1; number < 6; ++number) insert(key(number), object(number));
  EXPECT_EQ(usage().entries, 3);

  clear();
  EXPECT_EQ(usage().bytes, 0);
  EXPECT_THAT(files(), testing::UnorderedElementsAreArray(others));
}

}  // namespace
}  // namespace vitrify::disk_cache

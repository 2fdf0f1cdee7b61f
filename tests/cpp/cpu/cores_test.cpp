#include "cpu/device/cores.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <thread>

#include "../base/scratch_folder.h"

namespace vitrify::cpu {
namespace {

class Quota : public testing::Test, protected ScratchFolder {
 protected:
  void describe(const std::string& groups, const std::string& mounts) const {
    write("proc/self/cgroup", groups);
    write("proc/self/mountinfo",
          "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n" + mounts);
  }
};

TEST_F(Quota, IsAbsentWithoutControlGroups) { EXPECT_EQ(read_cpu_quota(path), std::nullopt); }

TEST_F(Quota, IsInWholeCoresAndAtLeastOne) {
  describe("0::/\n", "30 22 0:26 / /sys/fs/cgroup ro,nosuid - cgroup2 cgroup rw\n");
  const std::vector<std::pair<std::string, std::optional<int>>> cases{
      {"400000 100000\n", 4}, {"250000 100000\n", 2}, {"10000 100000\n", 1},
      {"max 100000\n", {}},   {"100000 0\n", {}},     {"", {}}};
  for (const auto& [text, cores] : cases) {
    write("sys/fs/cgroup/cpu.max", text);
    EXPECT_EQ(read_cpu_quota(path), cores) << text;
  }
}

TEST_F(Quota, IsTheTightestOfTheGroupAndItsAncestors) {
  describe("0::/pods/pod:1/app\n",
           "30 22 0:26 / /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw\n");
  write("sys/fs/cgroup/pods/cpu.max", "800000 100000\n");
  write("sys/fs/cgroup/pods/other/cpu.max", "100000 100000\n");
  write("sys/fs/cgroup/pods/pod:1/cpu.max", "300000 100000\n");
  write("sys/fs/cgroup/pods/pod:1/app/cpu.max", "max 100000\n");
  EXPECT_EQ(read_cpu_quota(path), 3);
}

TEST_F(Quota, IsFoundInAContainersPartOfTheOlderHierarchy) {
  describe("5:cpuset:/elsewhere\n4:cpu,cpuacct:/docker/abc\n0::/\n",
           "31 22 0:27 /elsewhere /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
           "32 22 0:28 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
           "33 22 0:28 /docker/other /mnt/other ro - cgroup cgroup rw,cpu,cpuacct\n");
  for (const std::string group : {"sys/fs/cgroup/cpu,cpuacct", "mnt/other"}) {
    write(group + "/cpu.cfs_period_us", "50000\n");
    write(group + "/cpu.cfs_quota_us", "50000\n");
  }
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "100000\n");
  EXPECT_EQ(read_cpu_quota(path), 2);
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(read_cpu_quota(path), std::nullopt);
}

TEST(Cores, FollowTheAffinityOfTheCallingThread) {
  const std::jthread confined([] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_EQ(allowed_cores(), 1);
  });
}

}  // namespace
}  // namespace vitrify::cpu

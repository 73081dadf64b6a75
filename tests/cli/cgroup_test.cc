#include "kernels/cpu/cgroup.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <string>

namespace longleaf {
namespace {

class CgroupTest : public ::testing::Test {
 protected:
  void TearDown() override { remove_all(root_); }

  void Write(const std::string& name, const char* text) {
    create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }
  void Set(const std::string& name, const char* text) { Write("sys/fs/cgroup/" + name, text); }

  const std::filesystem::path root_ = ::testing::TempDir() + "cgroups " + std::to_string(getpid());
};

TEST_F(CgroupTest, TheTightestOnThePathCounts) {
  Write("proc/self/cgroup", "0::/system.slice/job:7/task\n");
  Set("system.slice/cpu.max", "350000 100000\n");
  Set("system.slice/memory.max", "9000\n");
  Set("system.slice/memory.stat", "anon 5000\nfile 3000\n");
  Set("system.slice/job:7/cpu.max", "800000 100000\n");
  Set("system.slice/job:7/memory.max", "6000\n");
  Set("system.slice/job:7/memory.stat", "anon 1000\n");
  Set("system.slice/job:7/task/cpu.max", "max 100000\n");
  Set("system.slice/job:7/task/memory.max", "max\n");
  Set("system.slice/neighbour/memory.max", "1\n");
  EXPECT_EQ(ReadCgroupLimits(root_).cores, 3);
  EXPECT_EQ(ReadCgroupLimits(root_).free_bytes, 4000);

  Set("system.slice/job:7/task/cpu.max", "50000 100000\n");
  Set("system.slice/job:7/task/memory.high", "700\n");
  EXPECT_EQ(ReadCgroupLimits(root_).cores, 1);
  EXPECT_EQ(ReadCgroupLimits(root_).free_bytes, 700);
}

TEST_F(CgroupTest, VersionOneHasAPathForEachController) {
  Write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/slurm\n3:memory:/slurm/job\n0::/\n");
  Set("cpu/cpu.cfs_quota_us", "-1\n");
  Set("cpu/cpu.cfs_period_us", "100000\n");
  Set("cpu/slurm/cpu.cfs_quota_us", "200000\n");
  Set("cpu/slurm/cpu.cfs_period_us", "100000\n");
  Set("memory/memory.limit_in_bytes", "9223372036854771712\n");
  Set("memory/slurm/job/memory.limit_in_bytes", "5000\n");
  Set("memory/slurm/job/memory.stat", "rss 1\ntotal_rss 1500\n");
  EXPECT_EQ(ReadCgroupLimits(root_).cores, 2);
  EXPECT_EQ(ReadCgroupLimits(root_).free_bytes, 3500);
}

TEST_F(CgroupTest, AContainerSeesItsOwnCgroupAsTheRoot) {
  EXPECT_EQ(ReadCgroupLimits(root_).cores, CgroupLimits().cores);
  Set("cpu.max", "400000 100000\n");
  for (const char* own : {"0::/\n", "0::/docker/unmounted\n", "0::/../outside\n"}) {
    Write("proc/self/cgroup", own);
    EXPECT_EQ(ReadCgroupLimits(root_).cores, 4) << own;
    EXPECT_EQ(ReadCgroupLimits(root_).free_bytes, CgroupLimits().free_bytes) << own;
  }
}

}  // namespace
}  // namespace longleaf

#include "kernels/cpu/machine.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "kernels/cpu/cgroup.h"
#include "kernels/cpu/cpu_backend.h"

namespace longleaf {
namespace {

namespace fs = std::filesystem;

// The number after `label` in a file of the kernel's, or with no label its first word.
std::optional<int64_t> ReadNumber(const fs::path& path, std::string_view label = "") {
  std::ifstream file(path);
  for (std::string word; !label.empty() && file >> word && word != label;) {
  }
  int64_t number = 0;
  return file >> number && number >= 0 ? std::optional(number) : std::nullopt;
}

// From the hierarchy's root down to this process's cgroup. Version 2 has one hierarchy, whose
// `controller` is empty. In a container the lower folders may not exist, and then set no limit.
std::vector<fs::path> CgroupFolders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders = {root / "sys/fs/cgroup" / controller};
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    // Such as "4:cpu,cpuacct:/slurm/job_7" or "0::/system.slice/longleaf.service".
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() < 3 ||
        !absl::StrContains(Cat(",", fields[1], ","), Cat(",", controller, ",")))
      continue;
    for (const fs::path& part : fs::path(fields[2]).relative_path()) {
      if (part == "..") break;  // Outside this namespace's view.
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

}  // namespace

CgroupLimits ReadCgroupLimits(const fs::path& root) {
  CgroupLimits limits;
  const auto limit_cores = [&](int64_t quota, int64_t period) {
    // Rounds down: threads that spin past the quota would all be throttled together.
    if (quota > 0 && period > 0)
      limits.cores = std::clamp<int64_t>(quota / period, 1, limits.cores);
  };
  const auto limit_memory = [&](const fs::path& folder, const char* file, const char* used) {
    if (const auto limit = ReadNumber(folder / file)) {
      const int64_t free = *limit - ReadNumber(folder / "memory.stat", used).value_or(0);
      limits.free_bytes = std::clamp<int64_t>(free, 0, limits.free_bytes);
    }
  };
  for (const fs::path& folder : CgroupFolders(root, "")) {
    int64_t quota = 0;
    int64_t period = 0;
    std::ifstream(folder / "cpu.max") >> quota >> period;
    limit_cores(quota, period);
    limit_memory(folder, "memory.max", "anon");
    limit_memory(folder, "memory.high", "anon");
  }
  for (const fs::path& folder : CgroupFolders(root, "cpu")) {
    limit_cores(ReadNumber(folder / "cpu.cfs_quota_us").value_or(0),
                ReadNumber(folder / "cpu.cfs_period_us").value_or(0));
  }
  for (const fs::path& folder : CgroupFolders(root, "memory")) {
    limit_memory(folder, "memory.limit_in_bytes", "total_rss");
  }
  return limits;
}

int AvailableCores() {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  return static_cast<int>(std::min<int64_t>(cores, ReadCgroupLimits().cores));
}

int64_t AvailableMemory() {
  const int64_t unused = sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const int64_t bytes = ReadNumber("/proc/meminfo", "MemAvailable:").value_or(unused >> 10) << 10;
  return std::min(bytes, ReadCgroupLimits().free_bytes);
}

int64_t SecondCacheBytes() {
  const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  return bytes > 0 ? bytes : 1 << 20;
}

absl::StatusOr<Buffer> MapMemory(int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  const size_t size = bytes + kHugePage;
  void* mapping = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) {
    return absl::ResourceExhaustedError(Cat("cannot reserve ", bytes >> 20, " MiB of memory"));
  }
  std::byte* start =
      static_cast<std::byte*>(mapping) + (-reinterpret_cast<uintptr_t>(mapping) % kHugePage);
  madvise(start, bytes, MADV_HUGEPAGE);  // Only a wish; small pages work too.
  return Buffer(start, [mapping, size](std::byte* /*start*/) { munmap(mapping, size); });
}

}  // namespace longleaf

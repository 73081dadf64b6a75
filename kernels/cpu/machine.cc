#include "kernels/cpu/machine.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>

#include "base/status.h"
#include "kernels/cpu/cpu_backend.h"

namespace longleaf {
namespace {

// The number after `label` in a file of the kernel's, or with no label its first word.
std::optional<int64_t> ReadNumber(const char* path, std::string_view label = "") {
  std::ifstream file(path);
  for (std::string word; !label.empty() && file >> word && word != label;) {
  }
  int64_t number = 0;
  return file >> number && number >= 0 ? std::optional(number) : std::nullopt;
}

std::optional<int64_t> CgroupCores() {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    quota = ReadNumber("/sys/fs/cgroup/cpu/cpu.cfs_quota_us").value_or(0);
    period = ReadNumber("/sys/fs/cgroup/cpu/cpu.cfs_period_us").value_or(0);
  }
  // Rounds down: threads that spin past the quota would all be throttled together.
  return quota > 0 && period > 0 ? std::optional(std::max<int64_t>(1, quota / period))
                                 : std::nullopt;
}

}  // namespace

int AvailableCores() {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  return static_cast<int>(std::min<int64_t>(cores, CgroupCores().value_or(cores)));
}

int64_t AvailableMemory() {
  const int64_t unused = sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  int64_t bytes = ReadNumber("/proc/meminfo", "MemAvailable:").value_or(unused >> 10) << 10;
  if (const auto limit = ReadNumber("/sys/fs/cgroup/memory.max")) {
    bytes = std::min(bytes, *limit - ReadNumber("/sys/fs/cgroup/memory.stat", "anon").value_or(0));
  }
  if (const auto limit = ReadNumber("/sys/fs/cgroup/memory/memory.limit_in_bytes")) {
    const auto used = ReadNumber("/sys/fs/cgroup/memory/memory.stat", "total_rss");
    bytes = std::min(bytes, *limit - used.value_or(0));
  }
  return bytes;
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

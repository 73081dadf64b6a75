#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>

namespace longleaf {

struct CgroupLimits {
  int64_t cores = std::numeric_limits<int64_t>::max();
  int64_t free_bytes = std::numeric_limits<int64_t>::max();
};

// The tightest limits of this process's cgroups and of all above them, in either version of
// cgroups. `root` holds proc/ and sys/.
CgroupLimits ReadCgroupLimits(const std::filesystem::path& root = "/");

}  // namespace longleaf

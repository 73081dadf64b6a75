#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/kv_pools.h"
#include "kernels/line_usage.h"

namespace longleaf {

// Device copies of one slice of the host pages that rows have been retrieving. Read-only, so a miss
// costs time and never changes a result.
class SliceCache {
 public:
  // `lines` has room for capacity.cache_lines slices.
  SliceCache(const KvPools& pools, const KvConfig& config, int slice, std::byte* lines);

  // Brings in as many of a step's host pages as fit. `pages` may repeat, and is reordered.
  FetchCounts Fetch(std::vector<PageRef>& pages);
  // The cached copy if there is one, and otherwise the slice in the host pool.
  std::byte* Locate(PageRef page) const;

 private:
  struct Line {
    int32_t host_place = -1;
    uint32_t serial = 0;
    LineUsage usage{};
  };

  int Find(PageRef page) const;

  const KvPools& pools_;
  int64_t slice_bytes_;
  int slice_;
  std::byte* bytes_;
  std::vector<Line> lines_;
  std::vector<int32_t> line_of_;                    // By host place; may be stale.
  std::vector<std::pair<float, int32_t>> victims_;  // Count of uses, and line.
  uint32_t step_ = 0;
};

}  // namespace longleaf

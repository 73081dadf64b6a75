// The bytes that weights and pages take, for the engine and for `longleaf plan` alike.
#pragma once

#include "worker/rank/memory_plan.h"

namespace longleaf {

// On each rank.
inline int64_t WeightBytes(const Setup& setup) {
  return setup.spec.Parameters() * (setup.int8.weights ? 1 : SizeOf(setup.type)) / setup.ranks;
}

// Adds one pool's pages, with the summaries and the cache of retrieved slices that go with them.
inline void AddPoolBytes(const KvShape& shape, const KvCapacity& counts, KvBudget& bytes) {
  bytes.device += counts.device_pages * shape.DevicePageBytes() +
                  counts.page_ids * shape.PageSummaryBytes() +
                  counts.cache_lines * shape.HostPageBytes();
  bytes.host += counts.host_pages * shape.HostPageBytes();
}

}  // namespace longleaf

// The bytes that weights and pages take, for the engine and for `longleaf plan` alike.
#pragma once

#include "worker/rank/memory_plan.h"

namespace longleaf {

// On each rank. By the headers of the weights, or by the config until those have been downloaded.
inline absl::StatusOr<int64_t> WeightBytes(const Setup& setup, const Checkpoint& checkpoint) {
  ASSIGN_OR_RETURN(const int64_t bytes,
                   CountWeightBytes(setup.spec, checkpoint, setup.type, setup.int8));
  return bytes / setup.ranks;
}
inline absl::StatusOr<int64_t> WeightBytes(const Setup& setup, const WorkerOptions& options) {
  return WeightBytes(setup, options.random_weights
                                ? Checkpoint()
                                : Checkpoint::Open(options.model).value_or(Checkpoint()));
}

// Adds one pool's pages, with the summaries and the cache of retrieved slices that go with them.
inline void AddPoolBytes(const KvShape& shape, const KvCapacity& counts, KvBudget& bytes) {
  bytes.device += counts.device_pages * shape.DevicePageBytes() +
                  counts.page_ids * shape.PageSummaryBytes() +
                  counts.cache_lines * shape.HostPageBytes();
  bytes.host += counts.host_pages * shape.HostPageBytes();
}

}  // namespace longleaf

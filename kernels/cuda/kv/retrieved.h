// Attention over the chosen blocks, page by page, so that a slice crosses the bus once however many
// rows want it.
#pragma once

#include "kernels/cuda/kv/visits.h"

namespace longleaf::cuda_kv {

struct Retrieval {
  Selection selection;
  SliceCache cache;
  Visits visits;
  int64_t wave_room = 0;           // The (row, head) pairs that `visits` and the scratch can hold.
  std::byte* staging = nullptr;    // A slice for each resident block.
  FetchCounts* fetches = nullptr;  // In host memory: a copy of the cache's counters.
};

// Once on each device, before the first launch.
cudaError_t SetUpRetrieved(PlaneFormat format);

int StagingSlices(int multiprocessors);

// Floats of scratch for one row and KV head.
inline int64_t RetrievedScratch(const Store& store) {
  return int64_t{store.rule.retrieve} * store.group_heads * (store.head_size + 2);
}

// Joins the chosen blocks, in ascending order, to the results and log-sums of AttendPlanned.
cudaError_t AttendRetrieved(Queue queue, const Store& store, const Retrieval& retrieval,
                            Scratch scratch, const Batch& batch, const AttentionLayer& layer,
                            Tensor out);

}  // namespace longleaf::cuda_kv

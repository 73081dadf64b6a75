// Where one PagedKv's numbers lie. Kernels take this view by value; it owns nothing.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/paged_kv.h"

namespace longleaf::cuda_kv {

using Bf16 = __nv_bfloat16;

// Where to launch, and how many blocks it takes to fill the GPU.
struct Queue {
  cudaStream_t stream = nullptr;
  int multiprocessors = 0;
};

// Finds a token within a plane of the device pool.
struct PageLayout {
  int64_t page_size = 0;
  int block = 0;
  int head_size = 0;

  LONGLEAF_SHARED int64_t Offset(const PageRef* table, int slot) const {
    return table[slot / block].home * page_size + slot % block * head_size;
  }
};

// A plane is [token][channel], and a slice is a plane of keys and then one of values. A page holds
// its slices in order; on the device, where far keys move, their planes of window keys follow.
//
// A member is one query head of one row: within a KV head, row * group_heads + the head's index.
struct Store {
  AttentionRule rule;
  KvCapacity capacity;
  int head_size = 0;
  int group_heads = 0;
  int slices = 0;
  int summary_width = 0;
  int importance_span = 0;
  int query_rows = 0;
  float score_scale = 0;  // Turns a dot product into a logit in base 2.

  Bf16* device_pool = nullptr;
  Bf16* host_pool = nullptr;
  Bf16* summaries = nullptr;
  float* importance = nullptr;
  Bf16* near_queries = nullptr;
  Bf16* far_queries = nullptr;  // Only where far keys move.
  float* log_sums = nullptr;    // Of each member's weights, in base 2. Only with a selector.

  LONGLEAF_SHARED int64_t PlaneSize() const { return int64_t{rule.block} * head_size; }
  LONGLEAF_SHARED int64_t SliceSize() const { return 2 * PlaneSize(); }
  LONGLEAF_SHARED int64_t DevicePageSize() const {
    return slices * PlaneSize() * (rule.moves_far_keys() ? 3 : 2);
  }
  LONGLEAF_SHARED Bf16* HostSlice(int place, int slice) const {
    return host_pool + (int64_t{place} * slices + slice) * SliceSize();
  }

  // Planes of the device pool's first page. Add an Offset to reach a token.
  LONGLEAF_SHARED Bf16* FarKeys(int slice) const { return device_pool + slice * SliceSize(); }
  LONGLEAF_SHARED Bf16* Values(int slice) const { return FarKeys(slice) + PlaneSize(); }
  LONGLEAF_SHARED Bf16* NearKeys(int slice) const {
    return rule.moves_far_keys() ? FarKeys(slices) + slice * PlaneSize() : FarKeys(slice);
  }
  LONGLEAF_SHARED PageLayout Layout() const { return {DevicePageSize(), rule.block, head_size}; }
  LONGLEAF_SHARED int64_t Offset(const PageRef* table, int slot) const {
    return Layout().Offset(table, slot);
  }

  LONGLEAF_SHARED Bf16* Summary(int page_id, int slice) const {
    return summaries + (int64_t{page_id} * slices + slice) * summary_width;
  }
  // A ring over positions.
  LONGLEAF_SHARED float* Importance(int state, int slice, int query_head) const {
    return importance +
           ((int64_t{state} * slices + slice) * group_heads + query_head) * importance_span;
  }

  // Importance is added after the pass, from the queries and log-sums of every layer. Otherwise
  // the layers take turns in one place.
  LONGLEAF_SHARED bool KeepsQueries() const { return rule.selector == Selector::kRepresentatives; }
  LONGLEAF_SHARED int64_t FirstMember(int first_slice, int head) const {
    return int64_t{KeepsQueries() ? first_slice + head : head} * query_rows * group_heads;
  }
  LONGLEAF_SHARED Bf16* NearQueries(int first_slice, int head) const {
    return near_queries + FirstMember(first_slice, head) * head_size;
  }
  LONGLEAF_SHARED Bf16* FarQueries(int first_slice, int head) const {
    return rule.moves_far_keys() ? far_queries + FirstMember(0, head) * head_size
                                 : NearQueries(first_slice, head);
  }
  LONGLEAF_SHARED float* LogSums(int first_slice, int head) const {
    return log_sums + FirstMember(first_slice, head);
  }
};

// Float32 space that one layer's kernels use in turn.
struct Scratch {
  float* data = nullptr;
  int64_t size = 0;
};

// The part of a layer's work that fits the scratch at once.
struct Wave {
  Range rows;
  Range heads;
};

// Covers a layer with waves of at most `room` (row, head) pairs, cutting between rows only where
// one head's do not fit. Stops at the first error.
template <class Run>
cudaError_t ForEachWave(int rows, int heads, int64_t room, Run run) {
  const int wave_rows = room < rows ? static_cast<int>(room) : rows;
  const int wave_heads = room / wave_rows < heads ? static_cast<int>(room / wave_rows) : heads;
  for (int head = 0; head < heads; head += wave_heads) {
    for (int row = 0; row < rows; row += wave_rows) {
      const Wave wave{{row, row + wave_rows < rows ? row + wave_rows : rows},
                      {head, head + wave_heads < heads ? head + wave_heads : heads}};
      if (const cudaError_t error = run(wave)) return error;
    }
  }
  return cudaSuccess;
}

}  // namespace longleaf::cuda_kv

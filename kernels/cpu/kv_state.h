// What the stages of the CPU's paged attention share.
#pragma once

#include <span>

#include "kernels/cpu/cpu_device.h"
#include "kernels/cpu/kv_pools.h"

namespace longleaf {

// An array of `width` numbers for each head and row.
template <class T>
struct PerRow {
  Buffer memory;
  int64_t rows = 0;
  int64_t width = 0;

  T* At(int head, int row) const {
    return reinterpret_cast<T*>(memory.get()) + (head * rows + row) * width;
  }
};

struct KvState {
  CpuDevice& device;
  KvConfig config;
  KvPools pools;

  // The group's queries, by Kept(). With representatives, Keep needs them after the pass.
  PerRow<Word> queries;
  PerRow<float> log_sums;      // Of each query's softmax, in units of log 2; by Kept() too.
  PerRow<Word> far_queries;    // Where far keys move; by head of the layer.
  PerRow<int32_t> selections;  // Blocks, ascending; by head of the layer.

  const AttentionRule& rule() const { return config.shape.rule; }
  int head_size() const { return config.shape.head_size; }
  int head_words() const { return device.Words(head_size()); }
  int group_heads() const { return config.shape.group_heads; }
  bool tracks_importance() const { return rule().selector == Selector::kRepresentatives; }

  int Kept(const AttentionLayer& layer, int head) const {
    return tracks_importance() ? layer.first_slice + head : head;
  }
  const Word* FarQueries(const AttentionLayer& layer, int head, int row) const {
    return rule().moves_far_keys() ? far_queries.At(head, row) : queries.At(Kept(layer, head), row);
  }
  int SelectionSize(int position) const {
    return std::min(rule().SealedBlocks(position), rule().retrieve);
  }
  // The page with a sequence's `slot`, which must be on the device.
  Slice SliceOf(const Batch& batch, const Segment& segment, int slot, int slice) const {
    return pools.OnDevice(batch.pages[segment.first_entry + slot / rule().block].home, slice);
  }
};

inline std::span<const Segment> SegmentsOf(const Batch& batch) {
  size_t count = 0;
  while (std::cmp_less(count, batch.row_count) && batch.segments[count].rows > 0) ++count;
  return {batch.segments, count};
}

}  // namespace longleaf

// Choosing blocks for each row and KV head.
#pragma once

#include "kernels/cuda/kv/store.h"

namespace longleaf::cuda_kv {

// All that the rest of retrieval knows of a selector.
struct Selection {
  int32_t* blocks = nullptr;
  int max_heads = 0;
  int max_blocks = 0;  // That a row can choose from.
  int retrieve = 0;

  // `retrieve` entries, of which the first Count are chosen blocks, ascending, and the rest -1.
  LONGLEAF_SHARED int32_t* List(int row, int head) const {
    return blocks + (int64_t{row} * max_heads + head) * retrieve;
  }
  LONGLEAF_SHARED static int Count(const AttentionRule& rule, const Row& row) {
    const int sealed = row.segment < 0 ? 0 : rule.SealedBlocks(row.position);
    return sealed < rule.retrieve ? sealed : rule.retrieve;
  }
};

// Floats of scratch for one row and KV head.
int64_t SelectionScratch(const Store& store, const Selection& selection);

cudaError_t SelectBlocks(Queue queue, const Store& store, const Selection& selection,
                         Scratch scratch, const Batch& batch, const Layer& layer);

}  // namespace longleaf::cuda_kv

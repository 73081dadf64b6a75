// Scoring blocks with a model's learned index.
#pragma once

#include "kernels/cuda/kv/store.h"

namespace longleaf::cuda_kv {

// [row][KV head][block], for some of a step's rows.
struct IndexScores {
  float* data = nullptr;
  Range rows;
  int max_blocks = 0;
};

// Scores at least the sealed blocks of every row that has more of them than it retrieves.
cudaError_t ScoreByIndex(Queue queue, const Store& store, const Batch& batch, const Layer& layer,
                         const IndexScores& scores);

}  // namespace longleaf::cuda_kv

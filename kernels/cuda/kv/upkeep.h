// The work between passes, and the summaries that a layer makes itself. Lists are in device
// memory and are not empty.
#pragma once

#include "kernels/cuda/kv/store.h"

namespace longleaf::cuda_kv {

struct KeptRows {
  const int32_t* rows = nullptr;  // Ascending.
  int count = 0;
};

cudaError_t MoveKeptRows(Queue queue, const Store& store, const Batch& batch, KeptRows kept);
// Comes after MoveKeptRows.
cudaError_t AddImportance(Queue queue, const Store& store, const Batch& batch, KeptRows kept);
cudaError_t SummarizePages(Queue queue, const Store& store, const Batch& batch,
                           const FilledPage* pages, int count, Range slices);

}  // namespace longleaf::cuda_kv

// Norms, rotation and the write into pages.
#pragma once

#include "kernels/cuda/kv/store.h"

namespace longleaf::cuda_kv {

struct Rotation {
  const double* frequencies = nullptr;
  int pairs = 0;
  float gain = 1;
  // [row][turning][pair]: cosine and sine.
  float2* turns = nullptr;
  // [position][pair], up to kMaxSkimSinks. Only where rows may skim.
  float2* sink_turns = nullptr;
};

// A page that has been copied to the device.
struct ArrivedPage {
  int32_t place = 0;
  int32_t first_position = 0;
};

// Once on each device, before the first launch.
cudaError_t SetUpWrite(Queue queue);

cudaError_t ComputeTurns(Queue queue, const Store& store, const Rotation& rotation,
                         const Batch& batch);
// Once for a store.
cudaError_t ComputeSinkTurns(Queue queue, const Store& store, const Rotation& rotation);
cudaError_t WriteRows(Queue queue, const Store& store, const Rotation& rotation, const Batch& batch,
                      const Layer& layer, PartialSums qkv);
// Where far keys move, gives pages the window keys that WriteRows gave them. Their places differ.
cudaError_t RebuildNearKeys(Queue queue, const Store& store, const Rotation& rotation,
                            const ArrivedPage* pages, int count);

}  // namespace longleaf::cuda_kv

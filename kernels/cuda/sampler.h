// Backend::Sample, wholly on the device.
#pragma once

#include "absl/status/status.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/split_sampler.h"
#include "kernels/sampling.h"

namespace longleaf {

class CudaSampler {
 public:
  explicit CudaSampler(CudaDevice& device) : device_(device), split_(device) {}

  absl::Status Reserve(int rows, int vocabulary);
  // The launches depend only on the shape of the logits, so a graph serves any mix of requests.
  void Queue(Tensor logits, const SampleBatch& batch);

 private:
  CudaDevice& device_;
  SplitSampler split_;
  Buffer memory_;
  Tensor
      scratch_;  // For masks and edits: a row as wide as the vocabulary for each row being sampled.
};

}  // namespace longleaf

// Backend::Sample, wholly on the device.
#pragma once

#include "absl/status/status.h"
#include "kernels/cuda/device.h"
#include "kernels/sampling.h"

namespace longleaf {

class CudaSampler {
 public:
  explicit CudaSampler(CudaDevice& device) : device_(device) {}

  absl::Status Reserve(int rows, int vocabulary);
  // One kernel, whatever the rows ask for, so that a graph serves any mix of requests.
  void Queue(Tensor logits, const SampleBatch& batch);

 private:
  CudaDevice& device_;
  Buffer originals_;  // For each block, the logits that its row's edits have replaced.
  int blocks_ = 0;
  int vocabulary_ = 0;
};

}  // namespace longleaf

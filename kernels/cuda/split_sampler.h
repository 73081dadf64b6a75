// Samples a few long rows with many blocks each, to the bits that one block for each row gives.
#pragma once

#include "absl/status/status.h"
#include "kernels/cuda/device.h"
#include "kernels/sampling.h"

namespace longleaf {

class SplitSampler {
 public:
  explicit SplitSampler(CudaDevice& device) : device_(device) {}

  absl::Status Reserve(int rows, int vocabulary);
  // Whether the rows are few and long enough to repay two more launches.
  bool Takes(Tensor logits) const;
  // `scratch` is at least as large as `logits`.
  void Queue(Tensor logits, const SampleBatch& batch, Tensor scratch);

 private:
  CudaDevice& device_;
  int max_rows_ = 0;
  Buffer tallies_;  // One for each row.
};

}  // namespace longleaf

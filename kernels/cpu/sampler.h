#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/cpu_device.h"
#include "kernels/sampling.h"

namespace longleaf {

// Samples one row at a time, for one thread. It keeps only scratch space between rows.
class RowSampler {
 public:
  explicit RowSampler(const CpuDevice& device) : device_(device) {}

  void Sample(std::span<const float> logits, const SampleBatch& batch, int row);

 private:
  // Applies the row's mask and edits.
  std::span<const float> Edit(std::span<const float> logits, const SampleBatch& batch,
                              const SampleRow& request);
  // Leaves in `weights_` the probabilities, not normalised, with zeros for filtered tokens.
  void Filter(std::span<const float> logits, float peak, const SampleRow& request);
  float TopKBar(std::span<const float> logits, int k);
  float TopPBar(std::span<const float> logits, float bar, float top_p);
  void Normalise();
  // From `weights_`.
  void Draw(uint64_t noise, std::span<int32_t> draws) const;
  int32_t DrawFromResidual(const SampleRow& request, const float* drafted);
  void Score(std::span<const float> logits, const SampleRow& request, Sampled& result);

  const CpuDevice& device_;
  std::vector<float> edited_;
  std::vector<float> weights_;
  std::vector<float> scratch_;
  std::vector<int32_t> tokens_;
};

}  // namespace longleaf

// An int8 key has one scale, so a channel far larger than the rest, such as one with Qwen's biases,
// would blunt them all. These divide each key channel by about its size, and multiply the queries'
// by as much. The factors are powers of two and equal within a pair that rotates together, so no
// product of a query and a key changes.
#pragma once

#include <span>

#include "worker/model/spec.h"

namespace longleaf {

// The rows of a projection for whole heads, in float32.
struct HeadWeights {
  Tensor weights;
  std::span<float> bias;  // May be empty.
};

// `input_gain` is that of the norm before the projections.
void BalanceProjections(const ModelSpec& spec, std::span<const float> input_gain,
                        HeadWeights queries, HeadWeights keys);
// For a model with head norms, whose gains set the channels' sizes.
void BalanceGains(const ModelSpec& spec, std::span<float> query_gain, std::span<float> key_gain);

}  // namespace longleaf

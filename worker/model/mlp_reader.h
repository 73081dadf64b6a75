// Finds the three projections of an MLP or of each expert, however they are fused or stacked.
#pragma once

#include "worker/model/spec.h"
#include "worker/model/weight_reader.h"

namespace longleaf {

struct Mlp {
  Linear gate;
  Linear up;
  Linear down;
};

// `prefix` is such as "model.layers.0.mlp.".
absl::StatusOr<Mlp> ReadMlp(WeightReader& reader, const std::string& prefix, int width, int hidden,
                            bool biased = false);
// `prefix` is the layer's. The pieces of a shared expert come last.
absl::StatusOr<std::vector<Mlp>> ReadExperts(WeightReader& reader, const std::string& prefix,
                                             const ModelSpec& spec);

}  // namespace longleaf

// One rank's shard of a model's weights, on its device.
#pragma once

#include <vector>

#include "kernels/backend.h"
#include "worker/model/checkpoint.h"
#include "worker/model/spec.h"
#include "worker/options.h"

namespace longleaf {

// A product whose input is spread over the ranks by columns.
struct Projection {
  Matrix matrix;
  std::vector<Range> inputs;  // By rank.
  bool routed = false;
};

struct LayerWeights {
  Buffer attention_gain;
  Matrix qkv;
  Buffer query_gain;
  Buffer key_gain;
  Buffer index_query_gain;
  Buffer index_key_gain;
  int kv_heads = 0;
  Projection attention_output;
  Buffer mlp_gain;
  Matrix router;  // Whole on every rank, and never int8.
  Buffer router_bias;
  // Each expert is sharded like an ordinary MLP, which keeps the ranks' loads equal.
  Matrix gate_and_up;
  Projection down;
};

struct Weights {
  int rank = 0;
  // Projections are sharded by their inputs and summed, which halves the collectives but makes the
  // rounding depend on the number of ranks. Otherwise they are sharded by outputs, like the rest.
  bool sums_over_ranks = false;
  std::vector<Range> width;  // By rank.
  std::vector<Range> vocabulary;

  Matrix embedding;
  std::vector<LayerWeights> layers;
  Buffer final_gain;
  Matrix unembedding;  // Empty if tied.
};

struct Shard {
  int rank = 0;
  int ranks = 1;
  Int8Options int8;
};

absl::StatusOr<Weights> LoadWeights(const ModelSpec& spec, Checkpoint& checkpoint, Backend& backend,
                                    const Shard& shard);

}  // namespace longleaf

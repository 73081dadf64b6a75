// One rank's shard of a model's weights, on its device. What a family lacks is null.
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

struct AttentionWeights {
  int kv_heads = 0;
  Buffer gain;
  Matrix qkv;
  Buffer query_gain;
  Buffer key_gain;
  Buffer index_query_gain;
  Buffer index_key_gain;
  Buffer sink_logits;
  Projection output;
  Buffer post_gain;
};

// An MLP, or all the experts. Each is sharded like an MLP, which keeps the ranks' loads equal.
struct MlpWeights {
  Buffer gain;
  Matrix gate_and_up;
  Projection down;
  Buffer post_gain;  // Where the layer has both kinds.
};

// Whole on every rank.
struct RouterWeights {
  Buffer gain;  // If it has a norm of its own.
  Matrix matrix;
  Buffer choice_bias;
  Buffer expert_scales;
};

struct LayerWeights {
  AttentionWeights attention;
  MlpWeights mlp;
  RouterWeights router;
  MlpWeights experts;
  Buffer post_gain;  // Of the feed-forward block's output.
  float scalar = 1;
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

absl::StatusOr<Weights> LoadWeights(const ModelSpec& spec, const Checkpoint& checkpoint,
                                    Backend& backend, const Shard& shard);
// What the matrices of all ranks would take, where floats have `type`. Reads only headers.
absl::StatusOr<int64_t> CountWeightBytes(const ModelSpec& spec, const Checkpoint& checkpoint,
                                         DType type, Int8Options int8);

}  // namespace longleaf

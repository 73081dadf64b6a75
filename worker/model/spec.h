// A model as data. Every family runs the same forward pass.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/experts.h"
#include "kernels/matrix.h"
#include "kernels/paged_kv.h"

namespace longleaf {

inline constexpr int kMaxBlock = 1024;     // Tokens.
inline constexpr int kMaxRetrieve = 4096;  // Blocks.

struct LayerSpec {
  int window = 0;        // Of a sliding-window layer; 0 sees everything.
  bool indexed = false;  // Chooses its blocks by a learned index.
  bool routed = false;   // Has experts in place of the MLP.
};

struct ModelSpec {
  std::string family;  // transformers' model_type.
  int vocabulary = 0;
  int width = 0;
  int mlp_width = 0;
  int kv_heads = 0;
  int group_heads = 0;  // Query heads for each KV head.
  int head_size = 0;
  int trained_context = 0;  // As extended by the rope scaling.
  float epsilon = 0;
  float gain_offset = 0;  // Added to the stored gain of every norm.
  bool tied_embeddings = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool head_norms = false;
  Rotary rotary;
  Gating gating;
  std::vector<LayerSpec> layers;

  AttentionRule index_rule;  // Of the indexed layers, if there are any.
  Routing routing;           // Of the routed layers, likewise.
  bool router_bias = false;
  int expert_width = 0;
  int shared_width = 0;  // A shared expert is served as so many of the ordinary width.

  int GroupWidth() const { return group_heads * head_size; }
  // The outputs of a layer's first product, for `heads` KV heads.
  int QkvWidth(const LayerSpec& layer, int heads) const;
  int64_t Parameters() const;
};

// Reads config.json in `folder`. `rope_scaling`, if not empty, is JSON that replaces the file's.
absl::StatusOr<ModelSpec> ReadModelSpec(const std::filesystem::path& folder,
                                        const std::string& rope_scaling = "");

}  // namespace longleaf

// A model as data. Every family runs the same forward pass.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/paged_kv.h"

namespace longleaf {

struct LayerSpec {
  int window = 0;  // Of a sliding-window layer; 0 sees everything.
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
  bool tied_embeddings = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool head_norms = false;
  Rotary rotary;
  std::vector<LayerSpec> layers;

  int GroupWidth() const { return group_heads * head_size; }
  int64_t Parameters() const;
};

// Reads config.json in `folder`. `rope_scaling`, if not empty, is JSON that replaces the file's.
absl::StatusOr<ModelSpec> ReadModelSpec(const std::filesystem::path& folder,
                                        const std::string& rope_scaling = "");

}  // namespace longleaf

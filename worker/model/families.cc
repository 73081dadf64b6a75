#include "worker/model/families.h"

#include <algorithm>
#include <array>
#include <map>

#include "absl/strings/str_join.h"

namespace longleaf {
namespace {

// A list with an entry for each layer, or null.
const Json* PerLayer(const ConfigReader& config, const char* key, const ModelSpec& spec) {
  const Json* list = config.Find(key);
  if (list == nullptr || (list->is_array() && list->size() == spec.layers.size())) return list;
  config.Fail(key, " must have an entry for each of num_hidden_layers");
  return nullptr;
}

// Absent, the window has transformers' default; null turns it off.
int SlidingWindow(const ConfigReader& config) {
  return config.IsNull("sliding_window") ? 0 : config.Count("sliding_window", 4096);
}

void SiluMlp(const ConfigReader& config) { config.Require("hidden_act", "silu"); }

void Llama(const ConfigReader& config, ModelSpec& spec) {
  SiluMlp(config);
  spec.qkv_bias = spec.output_bias = config.Flag("attention_bias", false);
}

void Mistral(const ConfigReader& config, ModelSpec& spec) {
  SiluMlp(config);
  config.Require("attention_bias", false);
  const Json* types = PerLayer(config, "layer_types", spec);
  for (size_t i = 0; i < spec.layers.size(); ++i) {
    const bool slides = types == nullptr || (*types)[i] == "sliding_attention";
    spec.layers[i].window = slides ? SlidingWindow(config) : 0;
  }
}

void QwenWindows(const ConfigReader& config, ModelSpec& spec) {
  if (!config.Flag("use_sliding_window", false)) return;
  const Json* types = PerLayer(config, "layer_types", spec);
  const Json* first = config.Find("max_window_layers");
  for (size_t i = 0; i < spec.layers.size(); ++i) {
    const bool slides = types != nullptr ? (*types)[i] == "sliding_attention"
                                         : (first != nullptr ? *first : Json(28)) <= i;
    spec.layers[i].window = slides ? SlidingWindow(config) : 0;
  }
}

void Qwen2(const ConfigReader& config, ModelSpec& spec) {
  SiluMlp(config);
  spec.qkv_bias = true;
  QwenWindows(config, spec);
}

void Qwen3(const ConfigReader& config, ModelSpec& spec) {
  Llama(config, spec);
  spec.head_norms = true;
  spec.head_size = config.Count("head_dim", 128);
  QwenWindows(config, spec);
}

Routing ReadExperts(const ConfigReader& config, int active) {
  const int routed =
      config.Count("num_local_experts", config.Count("num_experts", 128, kMaxExperts), kMaxExperts);
  return {routed, config.Count("num_experts_per_tok", std::min(active, routed), routed)};
}

void Qwen3Moe(const ConfigReader& config, ModelSpec& spec) {
  Llama(config, spec);
  if (config.Flag("use_sliding_window", false)) {
    for (LayerSpec& layer : spec.layers) layer.window = SlidingWindow(config);
  }
  config.Require("shared_expert_intermediate_size", 0);
  spec.head_norms = true;
  spec.routing = ReadExperts(config, 8);
  spec.routing.normalises = config.Flag("norm_topk_prob", false);
  spec.expert_width = config.Count("moe_intermediate_size", 768, 1 << 20);
  const Json* dense = config.Find("mlp_only_layers");
  const int step = config.Count("decoder_sparse_step", 1);
  for (int i = 0; i < std::ssize(spec.layers); ++i) {
    spec.layers[i].routed = (i + 1) % step == 0 &&
                            (dense == nullptr || std::count(dense->begin(), dense->end(), i) == 0);
  }
}

// Sets a flag of each layer from transformers' list of names, or else from the published list of
// zeros and ones.
void MarkLayers(const ConfigReader& config, const char* key, const Json* published,
                const std::map<std::string, bool>& names, bool fallback, bool LayerSpec::* flag,
                ModelSpec& spec) {
  const Json* list = PerLayer(config, key, spec);
  for (size_t i = 0; i < spec.layers.size(); ++i) {
    if (list == nullptr) {
      spec.layers[i].*flag =
          published != nullptr ? (*published)[i] != 0 && (*published)[i] != false : fallback;
    } else if (const Json& name = (*list)[i]; name.is_string() && names.contains(name)) {
      spec.layers[i].*flag = names.at(name);
    } else {
      config.Fail(key, " has ", name.dump(-1, ' ', /*ensure_ascii=*/true),
                  ", which is not supported");
    }
  }
}

void MiniMaxIndex(const ConfigReader& config, ModelSpec& spec) {
  const ConfigReader sparse = config.Section("sparse_attention_config");
  MarkLayers(config, "layer_types", PerLayer(sparse, "sparse_attention_freq", spec),
             {{"full_attention", false}, {"indexed_attention", true}, {"minimax_m3_sparse", true}},
             false, &LayerSpec::indexed, spec);
  if (std::ranges::none_of(spec.layers, &LayerSpec::indexed)) return;
  sparse.Require("use_sparse_attention", true);
  sparse.Require("sparse_score_type", "max");
  sparse.Require("sparse_init_block", 0);
  const Json* keys_only = PerLayer(sparse, "sparse_disable_index_value", spec);
  for (size_t i = 0; keys_only != nullptr && i < spec.layers.size(); ++i) {
    if (spec.layers[i].indexed && ((*keys_only)[i] == 0 || (*keys_only)[i] == false)) {
      config.Fail("sparse_disable_index_value is 0 in layer ", i,
                  "; index values are not supported");
    }
  }

  const auto size = [&](const char* own, const char* published, int fallback, int most) {
    return sparse.Find(published) != nullptr ? sparse.Count(published, {}, most)
                                             : config.Count(own, fallback, most);
  };
  const int block = size("index_block_size", "sparse_block_size", 128, kMaxBlock);
  const int local = size("index_local_blocks", "sparse_local_block", 1, kMaxRetrieve);
  const int chosen = size("index_topk_blocks", "sparse_topk_blocks", 16, kMaxRetrieve);
  const int channels = size("index_head_dim", "sparse_index_dim", 128, 1 << 16);
  spec.index_rule = {.block = block,
                     .window = local * block,
                     .selector = Selector::kIndex,
                     .retrieve = chosen - local,
                     .index_size = channels};
  if (size("index_n_heads", "sparse_num_index_heads", 4, 1024) != spec.kv_heads) {
    config.Fail("index_n_heads must equal num_key_value_heads");
  }
  if (block % 16 != 0) config.Fail("index_block_size must be a multiple of 16");
  if (local >= chosen) config.Fail("index_local_blocks must be below index_topk_blocks");
  if (channels != 32 && channels != 64 && channels != 128) {
    config.Fail("index_head_dim ", channels, " is not supported, only 32, 64 and 128");
  }
}

void MiniMaxM3(const ConfigReader& config, ModelSpec& spec) {
  config.Require("scoring_func", "sigmoid");
  config.Require("use_routing_bias", true);
  config.Require("n_shared_experts", 1);
  config.Require("use_gemma_norm", true);
  config.Require("use_qk_norm", true);
  config.Require("qk_norm_type", "per_head");
  config.Require("attention_output_gate", false);
  spec.head_size = config.Count("head_dim", 128);
  spec.trained_context = config.Count("max_position_embeddings", 1 << 19, 1 << 30);
  spec.head_norms = spec.router_bias = true;
  spec.gain_offset = 1;
  spec.gating = {static_cast<float>(config.Positive("swiglu_alpha", 1.702)),
                 static_cast<float>(config.Positive("swiglu_limit", 7)), 1};

  spec.expert_width = spec.mlp_width;
  spec.mlp_width = config.Count("dense_intermediate_size", 12288, 1 << 20);
  spec.shared_width = config.Count("shared_intermediate_size", 3072, 1 << 20);
  spec.routing = ReadExperts(config, 4);
  spec.routing.shared = CeilDiv(spec.shared_width, spec.expert_width);
  spec.routing.score = RouterScore::kSigmoid;
  spec.routing.normalises = true;
  spec.routing.scale = static_cast<float>(config.Positive("routed_scaling_factor", 2));
  MarkLayers(config, "mlp_layer_types", PerLayer(config, "moe_layer_freq", spec),
             {{"dense", false}, {"sparse", true}}, true, &LayerSpec::routed, spec);
  MiniMaxIndex(config, spec);
}

constexpr RopeDefaults kMiniMaxRope = {.theta = 5e6, .may_be_partial = true};
constexpr std::array<Family, 7> kFamilies = {{{"llama", Llama},
                                              {"mistral", Mistral},
                                              {"qwen2", Qwen2},
                                              {"qwen3", Qwen3},
                                              {"qwen3_moe", Qwen3Moe},
                                              {"minimax_m3_vl", MiniMaxM3, kMiniMaxRope},
                                              {"minimax_m3_vl_text", MiniMaxM3, kMiniMaxRope}}};

}  // namespace

const Family* FindFamily(const std::string& name) {
  const auto* family = std::ranges::find(kFamilies, name, &Family::name);
  return family != kFamilies.end() ? family : nullptr;
}

std::string ListFamilies() {
  return absl::StrJoin(kFamilies, ", ",
                       [](std::string* out, const Family& family) { out->append(family.name); });
}

}  // namespace longleaf

#include "worker/model/spec.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "worker/model/families.h"

namespace longleaf {
namespace {

constexpr int kMaxLayers = 1024;
constexpr char kUseUnquantised[] = "use the model's bf16, f16 or f32 checkpoint";

void ReadShape(const ConfigReader& config, ModelSpec& spec) {
  spec.vocabulary = config.Count("vocab_size");
  spec.width = config.Count("hidden_size", {}, 1 << 16);
  spec.mlp_width = config.Count("intermediate_size", {}, 1 << 20);
  spec.layers.resize(config.Count("num_hidden_layers", {}, kMaxLayers));
  const int heads = config.Count("num_attention_heads", {}, 1024);
  spec.kv_heads = config.Count("num_key_value_heads", heads, 1024);
  spec.group_heads = heads / spec.kv_heads;
  spec.head_size = config.Count("head_dim", spec.width / heads);
  spec.trained_context = config.Count("max_position_embeddings", 2048, 1 << 30);
  spec.epsilon = static_cast<float>(config.Positive("rms_norm_eps", 1e-6));
  spec.tied_embeddings = config.Flag("tie_word_embeddings", false);
  if (heads % spec.kv_heads != 0) {
    config.Fail("num_attention_heads must be a multiple of num_key_value_heads");
  }
}

void RefuseQuantised(const ConfigReader& config) {
  for (const char* key : {"quantization_config", "quantization", "compression_config"}) {
    if (config.Find(key) == nullptr) continue;
    const std::string method = config.Section(key).Text("quant_method", "by an unknown method");
    config.Fail("the weights are quantised (", key, ": ", absl::CHexEscape(method), "); ",
                kUseUnquantised);
  }
}

// NVIDIA's checkpoints may say so only here, beside a config.json that looks like the original's.
absl::Status RefuseQuantised(const std::filesystem::path& file) {
  const absl::StatusOr<Json> json = ReadJsonFile(file);
  if (!json.ok()) return absl::IsNotFound(json.status()) ? absl::OkStatus() : json.status();
  absl::Status status;
  const ConfigReader whole(*json, status);
  const std::string method =
      whole.Section("quantization").Text("quant_algo", whole.Text("quant_algo", ""));
  if (!method.empty())
    whole.Fail("the weights are quantised (", absl::CHexEscape(method), "); ", kUseUnquantised);
  return Annotate(status, file.string());
}

// Keys that change the function in transformers, in vLLM or in a publisher's own code, each with
// the value that does not. A family that comes to honour one must take it off this list.
void RefuseOtherFunctions(const ConfigReader& config) {
  for (const char* key :
       {"alibi", "bias", "mlp_bias", "parallel_attn", "rope_interleaved", "rope_traditional",
        "use_bidirectional_attention", "use_parallel_residual"}) {
    config.Require(key, false);
  }
  for (const char* key : {"embedding_multiplier", "logit_scale", "logits_scaling",
                          "residual_multiplier", "rope_ratio", "scale_emb"}) {
    config.Require(key, 1);
  }
  config.Require("is_causal", true);
  config.Require("per_layer_config", Json::object());
  for (const char* key :
       {"attention_chunk_size", "attention_multiplier", "attn_logit_softcapping", "clip_qkv",
        "final_logit_softcapping", "interleaved_sliding_window", "llama_4_scaling",
        "no_rope_layer_interval", "no_rope_layers", "query_pre_attn_scalar", "rope_local_base_freq",
        "scale_depth", "sliding_window_pattern"}) {
    if (config.Find(key) != nullptr) config.Fail(key, " is not supported");
  }
}

// Whether or not the family read layer_types, the layers must be what it says.
void CheckLayerTypes(const ConfigReader& config, const ModelSpec& spec) {
  const Json* types = config.Find("layer_types");
  if (types == nullptr) return;
  if (!types->is_array() || types->size() != spec.layers.size()) {
    return config.Fail("layer_types must have an entry for each of num_hidden_layers");
  }
  for (size_t i = 0; i < spec.layers.size(); ++i) {
    const char* served = spec.layers[i].window > 0 ? "sliding_attention" : "full_attention";
    if (spec.layers[i].indexed || (*types)[i] == served) continue;
    config.Fail("layer_types has ", (*types)[i].dump(-1, ' ', /*ensure_ascii=*/true), " for layer ",
                i, ", where ", spec.family, " with these settings has only ", served);
  }
}

// Qwen's 1M models reach max_position_embeddings only by dual chunk attention, which reuses the
// distances that they were trained on.
void LimitToOneChunk(const ConfigReader& config, ModelSpec& spec) {
  if (config.Find("dual_chunk_attention_config") == nullptr) return;
  const ConfigReader chunks = config.Section("dual_chunk_attention_config");
  const char* key = "original_max_position_embeddings";
  spec.trained_context = std::min(spec.trained_context,
                                  chunks.Count(chunks.Find(key) != nullptr ? key : "chunk_size"));
}

void RefuseUnsupported(const ConfigReader& config, const ModelSpec& spec) {
  RefuseOtherFunctions(config);
  CheckLayerTypes(config, spec);
  if (spec.head_size != 64 && spec.head_size != 128) {
    config.Fail("heads of size ", spec.head_size, " are not supported, only 64 and 128");
  }
  for (const int width : {spec.width, spec.mlp_width, spec.expert_width, spec.shared_width}) {
    if (width % 16 != 0)
      config.Fail("hidden_size and each intermediate_size must be multiples of 16");
  }
  if (spec.routing.experts() > kMaxExperts || spec.routing.active > kMaxActiveExperts) {
    config.Fail("num_experts_per_tok may be at most ", kMaxActiveExperts,
                ", and num_local_experts, with the ",
                "shared expert's pieces of intermediate_size, at most ", kMaxExperts);
  }
}

}  // namespace

int ModelSpec::QkvWidth(const LayerSpec& layer, int heads) const {
  const int index = layer.indexed && heads > 0 ? (heads + 1) * index_rule.index_size : 0;
  return heads * (GroupWidth() + 2 * head_size) + index;
}

int64_t ModelSpec::Parameters() const {
  int64_t columns = int64_t{vocabulary} * (tied_embeddings ? 1 : 2);
  for (const LayerSpec& layer : layers) {
    const int64_t experts = routing.routed * (int64_t{3} * expert_width + 1) + 3 * shared_width;
    columns += QkvWidth(layer, kv_heads) + kv_heads * GroupWidth();
    columns += layer.routed ? experts : 3 * mlp_width;
  }
  return columns * width;
}

absl::StatusOr<ModelSpec> ReadModelSpec(const std::filesystem::path& folder,
                                        const std::string& rope_scaling) {
  const std::filesystem::path path = folder / "config.json";
  ASSIGN_OR_RETURN(const Json json, ReadJsonFile(path));
  absl::Status status;
  const ConfigReader whole(json, status);
  ModelSpec spec{.family = whole.Text("model_type", "")};
  const Family* family = FindFamily(spec.family);
  if (family == nullptr) {
    return InvalidArgument(path.string(), ": model_type '", absl::CHexEscape(spec.family),
                           "' is not supported; use one of ", ListFamilies());
  }
  // A model that also sees images nests the part that we serve.
  const ConfigReader config =
      whole.Find("text_config") != nullptr ? whole.Section("text_config") : whole;
  RefuseQuantised(whole);
  RefuseQuantised(config);
  ReadShape(config, spec);
  spec.tied_embeddings |= whole.Flag("tie_word_embeddings", false);
  family->describe(config, spec);
  LimitToOneChunk(config, spec);
  RefuseUnsupported(config, spec);
  RETURN_IF_ERROR(Annotate(status, path.string()));
  RETURN_IF_ERROR(RefuseQuantised(folder / "hf_quant_config.json"));

  if (rope_scaling.empty()) {
    ReadRope(config, family->rope, nullptr, spec);
    RETURN_IF_ERROR(Annotate(status, path.string()));
  } else {
    const absl::StatusOr<Json> scaling = ParseJson(rope_scaling);
    RETURN_IF_ERROR(Annotate(scaling.status(), "--rope-scaling"));
    ReadRope(config, family->rope, &*scaling, spec);
    RETURN_IF_ERROR(Annotate(status, Cat(path.string(), " with --rope-scaling")));
  }
  return spec;
}

}  // namespace longleaf

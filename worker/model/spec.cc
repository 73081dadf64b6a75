#include "worker/model/spec.h"

#include <array>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "worker/model/config_reader.h"
#include "worker/model/rope.h"

namespace longleaf {
namespace {

constexpr int kMaxLayers = 1024;

// Absent, the window has transformers' default; null turns it off.
int SlidingWindow(const ConfigReader& config) {
  return config.IsNull("sliding_window") ? 0 : config.Count("sliding_window", 4096);
}

void Llama(const ConfigReader& config, ModelSpec& spec) {
  spec.qkv_bias = spec.output_bias = config.Flag("attention_bias", false);
}

void Mistral(const ConfigReader& config, ModelSpec& spec) {
  for (LayerSpec& layer : spec.layers) layer.window = SlidingWindow(config);
}

void QwenWindows(const ConfigReader& config, ModelSpec& spec) {
  if (!config.Flag("use_sliding_window", false)) return;
  const Json* types = config.Find("layer_types");
  if (types != nullptr && (!types->is_array() || types->size() != spec.layers.size())) {
    return config.Fail("layer_types must have an entry for each of num_hidden_layers");
  }
  const Json* first = config.Find("max_window_layers");
  for (size_t i = 0; i < spec.layers.size(); ++i) {
    const bool slides = types != nullptr ? (*types)[i] == "sliding_attention"
                                         : (first != nullptr ? *first : Json(28)) <= i;
    spec.layers[i].window = slides ? SlidingWindow(config) : 0;
  }
}

void Qwen2(const ConfigReader& config, ModelSpec& spec) {
  spec.qkv_bias = true;
  QwenWindows(config, spec);
}

void Qwen3(const ConfigReader& config, ModelSpec& spec) {
  Llama(config, spec);
  spec.head_norms = true;
  spec.head_size = config.Count("head_dim", 128);
  QwenWindows(config, spec);
}

struct Family {
  const char* name;
  void (*describe)(const ConfigReader&, ModelSpec&);
};
constexpr std::array<Family, 4> kFamilies = {
    {{"llama", Llama}, {"mistral", Mistral}, {"qwen2", Qwen2}, {"qwen3", Qwen3}}};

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

void RefuseUnsupported(const ConfigReader& config, const ModelSpec& spec) {
  if (const Json* quantization = config.Find("quantization_config")) {
    const std::string method = config.Within(*quantization).Text("quant_method", "unknown");
    config.Fail("the weights are quantised (", absl::CHexEscape(method),
                "); use the model's bf16, f16 or f32 checkpoint");
  }
  if (const std::string name = config.Text("hidden_act", "silu"); name != "silu") {
    config.Fail("hidden_act '", absl::CHexEscape(name), "' is not supported, only silu");
  }
  if (config.Flag("mlp_bias", false)) config.Fail("mlp_bias is not supported");
  if (spec.head_size != 64 && spec.head_size != 128) {
    config.Fail("heads of size ", spec.head_size, " are not supported, only 64 and 128");
  }
  if (spec.width % 16 != 0 || spec.mlp_width % 16 != 0) {
    config.Fail("hidden_size and intermediate_size must be multiples of 16");
  }
}

}  // namespace

int64_t ModelSpec::Parameters() const {
  const int64_t layer_columns = int64_t{kv_heads} * 2 * (GroupWidth() + head_size) + 3 * mlp_width;
  return width * (layer_columns * std::ssize(layers) + vocabulary * (tied_embeddings ? 1 : 2));
}

absl::StatusOr<ModelSpec> ReadModelSpec(const std::filesystem::path& folder,
                                        const std::string& rope_scaling) {
  const std::filesystem::path path = folder / "config.json";
  ASSIGN_OR_RETURN(const Json json, ReadJsonFile(path));
  absl::Status status;
  const ConfigReader config(json, status);
  ModelSpec spec{.family = config.Text("model_type", "")};
  const auto* family = std::ranges::find(kFamilies, spec.family, &Family::name);
  if (family == kFamilies.end()) {
    const auto name = [](std::string* out, const Family& known) { out->append(known.name); };
    return InvalidArgument(path.string(), ": model_type '", absl::CHexEscape(spec.family),
                           "' is not supported; use one of ", absl::StrJoin(kFamilies, ", ", name));
  }
  ReadShape(config, spec);
  family->describe(config, spec);
  RefuseUnsupported(config, spec);
  RETURN_IF_ERROR(Annotate(status, path.string()));

  if (rope_scaling.empty()) {
    ReadRope(config, nullptr, spec);
    RETURN_IF_ERROR(Annotate(status, path.string()));
  } else {
    const absl::StatusOr<Json> scaling = ParseJson(rope_scaling);
    RETURN_IF_ERROR(Annotate(scaling.status(), "--rope-scaling"));
    ReadRope(config, &*scaling, spec);
    RETURN_IF_ERROR(Annotate(status, "--rope-scaling"));
  }
  return spec;
}

}  // namespace longleaf

#include "worker/model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/strings/escaping.h"

namespace longleaf {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr char kOriginalLength[] = "original_max_position_embeddings";
// The last says only how the model was made.
constexpr std::string_view kKnownKeys[] = {"rope_type",       "type",
                                           "rope_theta",      "partial_rotary_factor",
                                           "factor",          kOriginalLength,
                                           "low_freq_factor", "high_freq_factor",
                                           "beta_fast",       "beta_slow",
                                           "truncate",        "mscale",
                                           "mscale_all_dim",  "attention_factor",
                                           "finetuned"};

void RefuseUnknownKeys(const ConfigReader& rope) {
  for (const auto& [key, value] : rope.json().items()) {
    if (value.is_null() || std::ranges::count(kKnownKeys, key) > 0) continue;
    rope.Fail("the rope setting '", absl::CHexEscape(key),
              "' is not supported; --rope-scaling replaces the settings");
  }
}

void Extend(ModelSpec& spec, double context) {
  spec.trained_context =
      static_cast<int>(std::clamp<double>(context, spec.trained_context, 1 << 30));
}

// Slows a frequency by `factor` to the extent `slowed`, from 0 to 1.
double Blend(double frequency, double factor, double slowed) {
  return std::lerp(frequency, frequency / factor, std::clamp(slowed, 0.0, 1.0));
}

void Linear(const ConfigReader& rope, ModelSpec& spec) {
  const double factor = rope.Positive("factor");
  for (double& frequency : spec.rotary.frequencies) frequency /= factor;
  Extend(spec, spec.trained_context * factor);
}

void Llama3(const ConfigReader& rope, double original, ModelSpec& spec) {
  const double factor = rope.Positive("factor");
  const double low = rope.Positive("low_freq_factor");
  const double high = rope.Positive("high_freq_factor");
  for (double& frequency : spec.rotary.frequencies) {
    const double turns = original * frequency / kTurn;
    frequency = Blend(frequency, factor, (high - turns) / std::max(high - low, 1e-9));
  }
}

void Yarn(const ConfigReader& rope, double theta, double original, ModelSpec& spec) {
  std::vector<double>& frequencies = spec.rotary.frequencies;
  const double factor = rope.Positive("factor", spec.trained_context / original);
  const auto half = static_cast<double>(frequencies.size());
  // The pair of channels that makes so many turns over the original context.
  const auto pair_of = [&](double turns) {
    return half * std::log(original / (turns * kTurn)) / std::log(theta);
  };
  double low = pair_of(rope.Positive("beta_fast", 32));
  double high = pair_of(rope.Positive("beta_slow", 1));
  if (rope.Flag("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, 2 * half - 1);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const double slowed = (static_cast<double>(i) - low) / (high == low ? 0.001 : high - low);
    frequencies[i] = Blend(frequencies[i], factor, slowed);
  }

  const auto gain = [&](double scale) {
    return factor > 1 ? 0.1 * scale * std::log(factor) + 1 : 1;
  };
  const bool has_scales = rope.Find("mscale") != nullptr && rope.Find("mscale_all_dim") != nullptr;
  const double implied =
      has_scales ? gain(rope.Positive("mscale")) / gain(rope.Positive("mscale_all_dim")) : gain(1);
  spec.rotary.gain = static_cast<float>(rope.Positive("attention_factor", implied));
  Extend(spec, original * factor);
}

}  // namespace

void ReadRope(const ConfigReader& config, const RopeDefaults& defaults, const Json* replacement,
              ModelSpec& spec) {
  const ConfigReader own = config.Section("rope_parameters");
  const Json* scaling = replacement != nullptr ? replacement : config.Find("rope_scaling");
  if (replacement == nullptr && scaling != nullptr && *scaling == Json::object()) scaling = nullptr;
  const ConfigReader rope = scaling != nullptr ? config.Within(*scaling) : own;
  if (scaling != nullptr && !scaling->is_object()) {
    return config.Fail(R"(rope scaling must be an object such as {"rope_type":"yarn","factor":4})");
  }

  if (std::ranges::any_of(own.json(), &Json::is_object) ||
      std::ranges::any_of(rope.json(), &Json::is_object)) {
    return config.Fail("rope_parameters that are nested by layer type are not supported");
  }

  const auto setting = [&](const char* key, double fallback) {
    return rope.Positive(key, own.Positive(key, config.Positive(key, fallback)));
  };
  const double theta = setting("rope_theta", defaults.theta);
  if (theta <= 1) return config.Fail("rope_theta must be above 1");
  const double share = setting("partial_rotary_factor", 1);
  if (share != 1 && !defaults.may_be_partial) {
    return config.Fail("partial_rotary_factor ", share, " is not supported for ", spec.family);
  }
  const int room = spec.index_rule.indexed() ? std::min(spec.head_size, spec.index_rule.index_size)
                                             : spec.head_size;
  const int rotated = static_cast<int>(spec.head_size * std::min(share, 2.0));
  if (rotated < 2 || rotated % 2 != 0 || rotated > room) {
    return config.Fail("partial_rotary_factor gives ", rotated,
                       " rotated channels; that must be an even ", "number from 2 to ", room,
                       ", within head_dim and any index_head_dim");
  }
  const int half = rotated / 2;
  for (int i = 0; i < half; ++i)
    spec.rotary.frequencies.push_back(std::pow(theta, -1.0 * i / half));

  const std::string type = rope.Text("rope_type", rope.Text("type", "default"));
  // As in transformers, a length at the config's top level comes before the checkpoint's scaling.
  const bool from_top = config.Find(kOriginalLength) != nullptr &&
                        (replacement == nullptr || rope.Find(kOriginalLength) == nullptr);
  const double original = (from_top ? config : rope).Count(kOriginalLength, spec.trained_context);
  if (type == "linear") {
    Linear(rope, spec);
  } else if (type == "llama3") {
    Llama3(rope, original, spec);
  } else if (type == "yarn") {
    Yarn(rope, theta, original, spec);
  } else if (type != "default") {
    config.Fail("rope type '", absl::CHexEscape(type),
                "' is not supported; use default, linear, llama3 or yarn");
  } else if (rope.Find("factor") != nullptr &&
             (replacement != nullptr || rope.Text("rope_type", rope.Text("type", "")).empty())) {
    config.Fail("a factor needs a rope_type: linear, llama3 or yarn");
  }
  RefuseUnknownKeys(rope);
}

}  // namespace longleaf

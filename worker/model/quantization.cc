#include "worker/model/quantization.h"

#include <fnmatch.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "worker/model/checkpoint.h"
#include "worker/model/config_reader.h"

namespace longleaf {
namespace {

using enum Element;

constexpr int kMaxBlockSide = 1 << 16;
constexpr size_t kMaxSchemes = 64;
constexpr Scheme kTensorFp8 = {kE4M3, 0, 0};
constexpr Scheme kMxfp4 = {kE2M1, 1, 32};
constexpr Scheme kNvfp4 = {kE2M1, 1, 16};

void Refuse(const ConfigReader& config, const char* key, const char* supported) {
  const Json* value = config.Find(key);
  config.Fail("quantised weights with ", key, " ",
              (value != nullptr ? *value : Json()).dump(-1, ' ', /*ensure_ascii=*/true),
              " are not supported; use ", supported);
}

// 0 for a whole row.
int GroupSize(const ConfigReader& config) {
  const Json* size = config.Find("group_size");
  return size != nullptr && *size == -1 ? 0 : config.Count("group_size", 128, kMaxBlockSide);
}

Scheme BlockFp8(const ConfigReader& config, const char* key) {
  const Json* sides = config.Find(key);
  const auto is_side = [](const Json& side) {
    return side.is_number_integer() && side >= 1 && side <= kMaxBlockSide;
  };
  if (sides == nullptr || !sides->is_array() || sides->size() != 2 ||
      !std::ranges::all_of(*sides, is_side)) {
    Refuse(config, key, "two sizes, such as [128, 128]");
    return kTensorFp8;
  }
  return {kE4M3, (*sides)[0].get<int>(), (*sides)[1].get<int>(), false, DType::kF32};
}

std::vector<Scheme> Fp8(const ConfigReader& config) {
  config.Require("fmt", "e4m3");
  return {config.Find("weight_block_size") != nullptr ? BlockFp8(config, "weight_block_size")
                                                      : kTensorFp8};
}

std::vector<Scheme> Awq(const ConfigReader& config) {
  config.Require("bits", 4);
  config.Require("zero_point", true);
  for (const char* key : {"version", "format"}) {
    if (absl::AsciiStrToLower(config.Text(key, "gemm")) != "gemm") Refuse(config, key, "gemm");
  }
  return {{kInt4, 1, GroupSize(config), true, DType::kF16}};
}

Scheme ModelOptScheme(const ConfigReader& config) {
  const std::string algorithm = config.Text("quant_algo", "");
  if (algorithm == "FP8") return kTensorFp8;
  if (algorithm != "NVFP4" && algorithm != "W4A16_NVFP4")
    Refuse(config, "quant_algo", "FP8 or NVFP4");
  config.Require("group_size", kNvfp4.block_columns);
  return kNvfp4;
}

std::vector<Scheme> ModelOpt(const ConfigReader& config) {
  if (config.Text("quant_algo", "") != "MIXED_PRECISION") return {ModelOptScheme(config)};
  const ConfigReader layers = config.Section("quantized_layers");
  for (const auto& layer : layers.json().items())
    ModelOptScheme(layers.Section(layer.key().c_str()));
  return {kNvfp4, kTensorFp8};
}

void CheckCompressedFormat(const ConfigReader& config) {
  constexpr std::string_view kFormats[] = {"float-quantized",      "naive-quantized",
                                           "pack-quantized",       "nvfp4-pack-quantized",
                                           "mxfp4-pack-quantized", "mixed-precision"};
  if (std::ranges::count(kFormats, config.Text("format", "mixed-precision")) == 0) {
    Refuse(config, "format", "FP8, or a packed format of 4 bits");
  }
}

Scheme CompressedScheme(const ConfigReader& weights) {
  const bool floats = weights.Text("type", "int") == "float";
  const int bits = weights.Count("num_bits", 8);
  if (bits != 4 && (bits != 8 || !floats)) Refuse(weights, "num_bits", "4 bits, or FP8");
  if (const Json* order = weights.Find("actorder");
      order != nullptr && *order != false && *order != "weight" && *order != "static") {
    Refuse(weights, "actorder", "a checkpoint without weight_g_idx");
  }
  if (floats) weights.Require("symmetric", true);
  Scheme scheme{.element = bits == 8 ? kE4M3
                           : floats  ? kE2M1
                                     : kInt4,
                .zero_points = !weights.Flag("symmetric", true)};
  const std::string strategy =
      weights.Text("strategy", weights.Find("group_size") != nullptr ? "group" : "tensor");
  if (strategy == "block" && bits == 8) return BlockFp8(weights, "block_structure");
  if (strategy == "tensor" && bits == 8) return kTensorFp8;
  if (strategy == "group" || strategy == "tensor_group") {
    scheme.block_columns = GroupSize(weights);
  } else if (strategy != "channel") {
    Refuse(weights, "strategy", "channel or group, or with FP8 block or tensor");
  }
  return scheme;
}

std::vector<Scheme> CompressedTensors(const ConfigReader& config) {
  CheckCompressedFormat(config);
  config.Require("transform_config", Json::object());
  config.Section("sparsity_config").Require("format", "dense");
  const ConfigReader groups = config.Section("config_groups");
  std::vector<Scheme> schemes;
  for (const auto& item : groups.json().items()) {
    const ConfigReader group = groups.Section(item.key().c_str());
    CheckCompressedFormat(group);
    if (group.Find("weights") != nullptr)
      schemes.push_back(CompressedScheme(group.Section("weights")));
  }
  if (schemes.empty() || schemes.size() > kMaxSchemes) {
    config.Fail("compressed-tensors needs from 1 to ", kMaxSchemes, " config_groups with weights");
  }
  return schemes;
}

// They only size the weights before any are downloaded, so a regular expression is taken roughly.
std::vector<std::string> IgnoredNames(const ConfigReader& config) {
  std::vector<std::string> patterns;
  for (const char* key :
       {"ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules"}) {
    const Json* list = config.Find(key);
    for (const Json& entry : list != nullptr ? *list : Json()) {
      if (!entry.is_string()) continue;
      const std::string name = absl::StrReplaceAll(
          entry.get<std::string>(), {{"re:", ""}, {".*", "*"}, {"\\.", "."}, {"$", ""}});
      patterns.push_back(Cat("*", UsualName(name), ".*"));
    }
  }
  return patterns;
}

}  // namespace

WeightFormat Scheme::Format() const {
  // Four-bit kernels always take groups, so a row's one scale is repeated.
  constexpr int kRepeatedGroup = 128;
  const int group = block_columns == 0 && element != kE4M3 ? kRepeatedGroup : block_columns;
  return {element, group, scale_type, zero_points};
}

WeightFormat Quantization::LikelyFormat(const std::string& name) const {
  const auto matches = [&](const std::string& pattern) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  };
  return schemes.empty() || std::ranges::any_of(ignored, matches) ? WeightFormat()
                                                                  : schemes.front().Format();
}

Quantization ReadQuantization(const ConfigReader& section) {
  Quantization quantization{.ignored = IgnoredNames(section)};
  std::vector<Scheme>& schemes = quantization.schemes;
  const std::string method =
      section.Text("quant_method", section.Find("quant_algo") != nullptr ? "modelopt" : "");
  if (method == "fp8") {
    schemes = Fp8(section);
  } else if (method == "compressed-tensors") {
    schemes = CompressedTensors(section);
  } else if (method == "awq") {
    schemes = Awq(section);
  } else if (method == "modelopt") {
    schemes = ModelOpt(section);
  } else if (method == "mxfp4") {
    schemes = {kMxfp4};
    quantization.ignored.emplace_back("*.self_attn.*");
  } else {
    Refuse(section, "quant_method",
           "fp8, compressed-tensors, awq, mxfp4 or modelopt, or the unquantised checkpoint");
  }
  for (const Scheme& scheme : schemes) {
    if (scheme.block_columns % 16 == 0) continue;
    section.Fail("a group_size or a block of ", scheme.block_columns,
                 " inputs is not supported, only multiples of 16");
  }
  return quantization;
}

}  // namespace longleaf

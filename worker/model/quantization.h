// What a config says of its quantised weights. The tensors themselves say which are.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kernels/weight_format.h"

namespace longleaf {

class ConfigReader;

struct Scheme {
  Element element = Element::kFloat;
  // The weights that share a scale; 0 stands for all the rows, or all the columns.
  int block_rows = 1;
  int block_columns = 0;
  bool zero_points = false;
  DType scale_type = DType::kBF16;  // The usual one.

  WeightFormat Format() const;
};

struct Quantization {
  std::vector<Scheme> schemes;       // One file may mix them.
  std::vector<std::string> ignored;  // Shell patterns for the names of tensors that stay floats.

  // For a projection within a layer, when there are no files to tell.
  WeightFormat LikelyFormat(const std::string& name) const;
};

// `section` is a config's quantization_config, or the like from hf_quant_config.json.
Quantization ReadQuantization(const ConfigReader& section);

}  // namespace longleaf

#pragma once

#include "worker/model/config_reader.h"
#include "worker/model/spec.h"

namespace longleaf {

// What a family's rotation may have, beyond Llama's.
struct RopeTraits {
  bool may_be_partial = false;  // Heeds partial_rotary_factor.
  bool by_layer_type = false;   // And `rope_scaling` is only for the layers that do not slide.
  bool places_images = false;   // By settings that change nothing for text.
  bool grows_queries = false;   // Heeds llama_4_scaling_beta.
};

// transformers' name for such a layer.
const char* LayerType(const AttentionSpec& attention);

// Sets each layer's rotary, and extends the trained context, from either spelling of the config:
// `rope_parameters`, or `rope_theta` with `rope_scaling`. `replacement` may be null.
void ReadRope(const ConfigReader& config, const RopeTraits& traits, const Json* replacement,
              ModelSpec& spec);

}  // namespace longleaf

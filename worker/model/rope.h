#pragma once

#include "worker/model/config_reader.h"
#include "worker/model/spec.h"

namespace longleaf {

// What a family assumes where its config is silent.
struct RopeDefaults {
  double theta = 1e4;
  bool may_be_partial = false;  // Heeds partial_rotary_factor.
};

// Sets the spec's rotary, and extends its trained context, from either spelling of the config:
// `rope_parameters`, or `rope_theta` with `rope_scaling`. `replacement` may be null.
void ReadRope(const ConfigReader& config, const RopeDefaults& defaults, const Json* replacement,
              ModelSpec& spec);

}  // namespace longleaf

#pragma once

#include "worker/model/config_reader.h"
#include "worker/model/spec.h"

namespace longleaf {

// Sets the spec's rotary, and extends its trained context, from either spelling of the config:
// `rope_parameters`, or `rope_theta` with `rope_scaling`. `replacement` may be null.
void ReadRope(const ConfigReader& config, const Json* replacement, ModelSpec& spec);

}  // namespace longleaf

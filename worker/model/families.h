// What sets each family of models apart.
#pragma once

#include <string>

#include "worker/model/config_reader.h"
#include "worker/model/rope.h"
#include "worker/model/spec.h"

namespace longleaf {

struct Family {
  const char* name;  // transformers' model_type.
  // Completes a spec that has the common sizes.
  void (*describe)(const ConfigReader& config, ModelSpec& spec);
  RopeDefaults rope;
};

// Null if there is no such family.
const Family* FindFamily(const std::string& name);
std::string ListFamilies();

}  // namespace longleaf

#pragma once

#include <climits>

#include "kernels/attention_rule.h"

namespace longleaf {

// How a whole sequence is read. With its tokens, this decides every bit of its KV.
struct ReadPlan {
  ReadRule rule;
  int skim_end = INT_MAX;  // Skimming gives way to retrieval here.

  // The tail does not read the body's sinks as such, but they stay on the device.
  ReadRule At(int position) const {
    return {position < skim_end ? rule.mode : AttentionMode::kRetrieval, rule.sinks};
  }
};

}  // namespace longleaf

// How rows are sent to the experts of a layer.
#pragma once

#include <cstdint>

#include "kernels/tensor.h"

namespace longleaf {

inline constexpr int kMaxExperts = 1024;  // Shared ones included.
inline constexpr int kMaxActiveExperts = 32;

enum class RouterScore : uint8_t { kSoftmax, kSigmoid };

// A row chooses the `active` experts with the highest score plus bias; a tie goes to the lower
// one. Their weights are their scores, over their sum if `normalises`, times `scale`. Every row
// also takes the `shared` experts, which are numbered after the others, with a weight of 1, or if
// `gates_shared` the sigmoid of one more logit.
struct Routing {
  int routed = 0;
  int active = 0;
  int shared = 0;
  RouterScore score = RouterScore::kSoftmax;
  bool normalises = false;
  float scale = 1;
  bool gates_shared = false;

  LONGLEAF_SHARED int logits() const { return routed + (gates_shared ? 1 : 0); }
  LONGLEAF_SHARED int experts() const { return routed + shared; }
  LONGLEAF_SHARED int choices() const { return active + shared; }
};

// In device memory, a number for each routed expert. Either may be null.
struct RouterTerms {
  const float* bias = nullptr;    // Steers the choice, and not the weights.
  const float* scales = nullptr;  // Multiply the weights, last of all.
};

// One step's choices, in device memory. Choice `row * per_row + i` is the row's i-th, by ascending
// expert. Padding rows make none.
struct Routes {
  int per_row = 0;
  int32_t* experts = nullptr;  // By choice; -1 in padding.
  float* weights = nullptr;    // By choice.
  int32_t* grouped = nullptr;  // The choices, expert by expert, in any order within each.
  int32_t* starts = nullptr;   // Where each expert's begin in `grouped`, and then where they end.
};

}  // namespace longleaf

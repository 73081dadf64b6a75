// The attention flags, settled against the model.
#pragma once

#include <string_view>

#include "worker/rank/setup.h"

namespace longleaf {

// As --attention names it.
std::string_view NameOf(AttentionMode mode);

// Fills in the modes, the rules and the pools of a setup that has its spec and its context.
absl::Status SettleAttention(const AttentionOptions& options, Setup& setup);

// Adds the attention settings that the answer depends on.
void DescribeAttention(const Setup& setup, Settings& settings);

// INVALID_ARGUMENT, naming the flag, unless `value` is from `least` to `most`.
absl::Status CheckFlag(const char* flag, int value, int least, int most);

}  // namespace longleaf

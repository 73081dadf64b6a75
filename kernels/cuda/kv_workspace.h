// The device memory that a PagedKv on CUDA takes beside its pages, summaries and cache. This header
// needs no CUDA, so that a plan can count it.
#pragma once

#include <algorithm>

#include "kernels/paged_kv.h"

namespace longleaf::cuda_kv {

// Room for the unrotated sinks of one layer.
inline int SinkTokens(const KvConfig& config) {
  if (config.shape.rule.skim_window == 0) return 0;
  return std::min(config.capacity.states, kMaxStepSinks / kMaxSkimSinks) * kMaxSkimSinks;
}

// On Hopper, room to decode int8 for one layer: the sinks, and a step's keys with their window.
inline int DecodedTokens(const KvConfig& config) {
  constexpr int kLeastWindow = 32 << 10;
  const AttentionRule& rule = config.shape.rule;
  if (!config.shape.int8 || rule.indexed() || config.max_rows <= kMaxTreeNodes) return 0;
  const int window = std::min(std::max(rule.skim_window, kLeastWindow), config.max_context);
  return SinkTokens(config) + RoundUp(window + config.max_rows, rule.block) + rule.block;
}

}  // namespace longleaf::cuda_kv

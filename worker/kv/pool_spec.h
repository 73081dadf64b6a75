// How many pages a sequence needs, and where.
#pragma once

#include <algorithm>

#include "kernels/attention_rule.h"

namespace longleaf {

// The layers that share an attention rule share a pool, in which each page has its own home.
inline constexpr int kMaxPools = 3;

struct PoolSpec {
  AttentionRule rule;
  int device_pages = 0;
  int host_pages = 0;

  int Pages(int tokens) const { return CeilDiv(tokens, rule.block); }
  int SinkPages() const { return rule.sinks / rule.block; }
  // Pages that the window has passed are never read again.
  bool slides() const { return rule.window > 0 && !rule.retrieves(); }

  // Rows from `position` on need the sinks on the device, and the pages from this one on.
  int FirstNearPage(int position) const {
    if (rule.retrieves()) return SinkPages() + rule.SealedBlocks(position);
    return rule.WindowEdge(position) / rule.block;
  }
  // The most pages on the device at once, on the way to `tokens` by `chunk` rows a step.
  int DeviceDemand(int tokens, int chunk) const {
    if (rule.window == 0) return Pages(tokens);
    // After a prefix hit, representatives go back over a window that is already there.
    const int ahead = std::max(chunk, rule.SummaryLag() * rule.block);
    return std::min(Pages(tokens), SinkPages() + Pages(rule.window + ahead) + 1);
  }
  // Pages that may be needed at once over both tiers. A spare place lets two trade tiers.
  int Capacity() const { return device_pages + std::max(0, host_pages - 1); }
};

}  // namespace longleaf

// How many pages a sequence needs, and where.
#pragma once

#include <algorithm>
#include <span>

#include "worker/kv/read_plan.h"

namespace longleaf {

// The layers that share a rule and a shape share a pool, in which each page has its own home.
inline constexpr int kMaxPools = 4;

struct PoolSpec {
  AttentionRule rule;
  int device_pages = 0;
  int host_pages = 0;

  int Pages(int tokens) const { return CeilDiv(tokens, rule.block); }
  int SinkPages(ReadRule read) const {
    return std::max(rule.sinks, rule.summarizes() ? read.sinks : 0) / rule.block;
  }
  // The recent tokens that must be on the device; 0 is all. Skimming is followed by retrieval.
  int Window(ReadRule read) const {
    const int own = rule.For(read).window;
    return own == 0 ? 0 : std::max(own, rule.window);
  }
  // Pages that the window has passed are never read again.
  bool slides() const { return rule.window > 0 && !rule.retrieves(); }

  // Rows from `position` on need the sinks on the device, and the pages from this one on.
  int FirstNearPage(const ReadPlan& read, int position) const {
    const AttentionRule own = rule.For(read.At(position));
    const int edge = own.WindowEdge(position) / rule.block;
    const int unsealed = rule.sinks / rule.block + rule.SealedBlocks(position);
    if (own.retrieves()) return unsealed;
    return own.skims() ? std::min(edge, unsealed) : edge;
  }
  // The most pages on the device at once, on the way to `tokens` by `chunk` rows a step.
  int DeviceDemand(ReadRule read, int tokens, int chunk) const {
    if (Window(read) == 0) return Pages(tokens);
    // After a prefix hit, representatives go back over a window that is already there.
    const int ahead = std::max(chunk, rule.SummaryLag() * rule.block);
    return std::min(Pages(tokens), SinkPages(read) + Pages(Window(read) + ahead) + 1);
  }
  // The rows of a step that a sequence is sure of pages for. It may take more while there is room.
  int AssuredRows(ReadRule read) const {
    if (Window(read) == 0) return INT_MAX;
    const int rows = rule.summarizes() ? rule.window : INT_MAX;
    // A small pool means short steps, not a refusal.
    const int spare = (device_pages - SinkPages(read) - 1) * rule.block - Window(read);
    return spare > 0 ? std::min(rows, spare) : rows;
  }
  // Pages that may be needed at once over both tiers. A spare place lets two trade tiers.
  int Capacity() const { return device_pages + std::max(0, host_pages - 1); }
};

// In tokens, for a sequence that has the pools to itself.
inline int LongestSequence(std::span<const PoolSpec> pools, int page_ids, ReadRule read) {
  const int block = pools[0].rule.block;
  int pages = page_ids;
  for (const PoolSpec& spec : pools) {
    if (spec.DeviceDemand(read, (spec.device_pages + 1) * block, 1) > spec.device_pages) {
      pages = std::min(pages, spec.device_pages);
    } else if (!spec.slides()) {
      pages = std::min(pages, spec.Capacity());
    }
  }
  return static_cast<int>(std::min<int64_t>(int64_t{pages} * block, INT_MAX));
}

}  // namespace longleaf

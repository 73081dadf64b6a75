// Which rank holds what. Every rank can work out every other's share.
#pragma once

#include <algorithm>
#include <vector>

#include "worker/model/spec.h"

namespace longleaf {

// A KV head and its query heads stay together, since they select blocks together. Shares rotate by
// layer, so that uneven or empty ones even out and no KV is stored twice.
inline Range KvHeadsOf(const ModelSpec& spec, int layer, int rank, int ranks) {
  return Share(spec.layers[layer].attention.kv_heads, (rank + layer) % ranks, ranks);
}

// By rank; each starts at a multiple of 16.
inline std::vector<Range> SplitColumns(int columns, int ranks) {
  std::vector<Range> shares;
  for (int rank = 0; rank < ranks; ++rank) {
    const Range groups = Share(CeilDiv(columns, 16), rank, ranks);
    shares.push_back({groups.begin * 16, std::min(columns, groups.end * 16)});
  }
  return shares;
}

}  // namespace longleaf

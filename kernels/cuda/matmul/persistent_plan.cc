#include <algorithm>

#include "kernels/cuda/matmul/persistent.h"

namespace longleaf {

int PersistentPlan::RowTiles(const MatmulProblem& p) const {
  // On average, each expert leaves half a tile empty.
  if (p.routed()) return std::max(p.experts, p.out.rows / tile.rows + p.experts / 2);
  return CeilDiv(p.out.rows, tile.rows * (shares_weights ? 2 : 1));
}

int PersistentPlan::LineTiles(const MatmulProblem& p) const {
  return CeilDiv(p.lines, tile.lines * (shares_weights ? 1 : 2));
}

// A tie goes to the larger tile, and then to the pair that shares weights.
PersistentPlan PlanPersistent(const MatmulProblem& p, int multiprocessors) {
  const int pairs = std::max(1, multiprocessors / 2);
  PersistentPlan best = {};
  int64_t least = INT64_MAX;
  for (const PersistentTile tile : PersistentTiles(p.gated)) {
    if (p.bias != nullptr && !tile.TakesBias()) continue;
    for (const bool shares_weights : {true, false}) {
      // Short tiles that share x are slower than their cost says.
      if (shares_weights ? p.routed() : tile.rows == 64) continue;
      const PersistentPlan plan{tile, shares_weights};
      const int64_t tiles_each = CeilDiv(plan.RowTiles(p) * plan.LineTiles(p), pairs);
      // On an H100, roughly in proportion to the time taken.
      if (const int64_t cost = tiles_each * (tile.rows + 32) * (tile.lines + 32); cost < least) {
        least = cost;
        best = plan;
      }
    }
  }
  return best;
}

}  // namespace longleaf

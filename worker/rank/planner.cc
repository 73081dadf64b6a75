#include "worker/rank/planner.h"

#include <utility>

namespace longleaf {

void Planner::AddSegment(const PageTable& table, int committed, int state) {
  plan_.segments.push_back({.first_row = static_cast<int32_t>(plan_.rows.size()),
                            .committed = committed,
                            .stored = table.full * store_.page_tokens(),
                            .first_entry = static_cast<int32_t>(plan_.pools[0].table.size()),
                            .state = state});
  for (int pool = 0; pool < std::ssize(plan_.pools); ++pool) {
    for (const int page : table.pages) plan_.pools[pool].table.push_back(store_.Ref(pool, page));
  }
}

int Planner::AddNode(int32_t token, int position, int slot, uint64_t ancestors) {
  const auto segment = static_cast<int32_t>(plan_.segments.size() - 1);
  plan_.rows.push_back({token, position, slot, segment, ancestors});
  ++plan_.segments.back().rows;
  return static_cast<int>(plan_.rows.size()) - 1;
}

int Planner::AddSample(int row, const SampleRow& sample) {
  plan_.picks.push_back(row);
  plan_.samples.push_back(sample);
  return static_cast<int>(plan_.samples.size()) - 1;
}

StepPlan Planner::Take() {
  for (int pool = 0; pool < std::ssize(plan_.pools); ++pool) {
    PoolCopies copies = store_.TakeCopies(pool);
    plan_.pools[pool].copies = std::move(copies.ordered);
    plan_.pools[pool].background_copies = std::move(copies.background);
  }
  return std::exchange(plan_, {.pools = std::vector<PoolPlan>(plan_.pools.size())});
}

}  // namespace longleaf

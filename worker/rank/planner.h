#pragma once

#include "worker/kv/page_store.h"
#include "worker/rank/step_plan.h"

namespace longleaf {

// Writes step plans from a page store's books.
class Planner {
 public:
  explicit Planner(PageStore& store) : store_(store) {}

  // The plan being written.
  StepPlan& plan() { return plan_; }

  // Starts a sequence's rows. Every page must have been reserved by now, for all sequences, since
  // reserving moves pages.
  void AddSegment(const PageTable& table, int committed, int state);
  // These return the row's index.
  int AddChainRow(int32_t token, int position) { return AddNode(token, position, position, 0); }
  int AddNode(int32_t token, int position, int slot, uint64_t ancestors);
  // Returns the sample's index.
  int AddSample(int row, const SampleRow& sample);

  // Completes the plan with the copies that are due, and starts the next.
  StepPlan Take();

 private:
  PageStore& store_;
  StepPlan plan_{.pools = std::vector<PoolPlan>(store_.pools().size())};
};

}  // namespace longleaf

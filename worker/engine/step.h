// One step: from a schedule to rows, and from what was sampled back to the sequences.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "worker/draft/drafter.h"
#include "worker/engine/scheduler.h"
#include "worker/rank/planner.h"

namespace longleaf {

class Step {
 public:
  struct Outcome {
    Sequence* sequence;
    Update update;
  };

  Step(const Schedule& schedule, PageStore& store, Planner& planner);

  // Turns the rows of decoding sequences into trees, where the drafter has any and pages allow.
  absl::Status Speculate(Drafter& drafter, const StepCosts& costs, std::optional<int> nodes);
  StepPlan Plan();
  // Commits what was accepted, and leaves the upkeep of the KV in the planner's next plan.
  std::vector<Outcome> Settle(std::span<const Sampled> sampled, Drafter* drafter);
  // Adds the step's drafts to the totals, once it is settled.
  void Report(EngineStats& stats) const;

  // Names the set of sequences if all are decoding, so that steps can be compared.
  std::optional<uint64_t> DecodingBatch() const;

 private:
  // A chain of known tokens, whose last is the root of a tree if it is the sequence's last.
  struct Item {
    Sequence* sequence;
    int chain_rows;
    TokenTree tree;
    bool drafted = false;  // The drafter was asked.
    int accepted = 0;
    int first_row = 0;
    int first_sample = 0;

    bool generates() const {
      return chain_rows == sequence->gap() && sequence->known() < sequence->limit;
    }
  };

  void PlanItem(Item& item);
  SampleRow SampleAt(Item& item, int node);
  // Returns the accepted nodes, from the root.
  std::vector<int> Accept(const Item& item, std::span<const Sampled> sampled, Update& update);
  void Commit(const Item& item, int segment, std::span<const int> path);

  PageStore& store_;
  Planner& planner_;
  std::vector<Item> items_;
  int spare_rows_;
};

}  // namespace longleaf

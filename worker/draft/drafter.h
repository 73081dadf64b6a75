#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/sampling.h"
#include "worker/draft/step_costs.h"
#include "worker/draft/token_tree.h"
#include "worker/grammar/matcher.h"

namespace longleaf {

struct Draft {
  uint64_t sequence = 0;
  std::span<const int32_t> tokens;  // Only ever grows, for one sequence.
  SampleRow filters;                // The target's temperature, top-k, top-p and min-p.
  uint64_t seed = 0;
  int choice = 0;
  int max_depth = 0;
  // Appends the edits that the target makes to its logits after a path of drafted tokens.
  std::function<void(std::span<const int32_t> path, std::vector<LogitEdit>& edits)> write_edits;
  Matcher* matcher = nullptr;  // If the sequence has a grammar.

  // The drafter's answer; both start at just the root.
  TokenTree tree;
  // The size that was settled on before any token was drawn. Whether a tree is verified may depend
  // on this but not on the draws, or the residual rule would be biased.
  int planned_nodes = 1;
};

struct DraftBudget {
  int other_rows = 0;        // In the step without drafts, the roots included.
  int spare_rows = 0;        // For all the trees' other nodes.
  std::optional<int> nodes;  // For each tree. Without it, whatever makes the step most productive.
  const StepCosts& costs;
  double surcharge = 0;  // The share by which any tree at all lengthens the step.
};

// Runs on the engine's thread. Whatever it proposes, the answer stays the same.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // Fails only if the device does.
  virtual absl::Status Propose(std::span<Draft> drafts, const DraftBudget& budget) = 0;
  // The tokens that the step after Propose gave a sequence.
  virtual void Observe(uint64_t sequence, std::span<const int32_t> tokens) = 0;
  virtual void Forget(uint64_t sequence) = 0;
};

}  // namespace longleaf

#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "worker/model/model.h"
#include "worker/rank/step_plan.h"

namespace longleaf {

// Runs step plans for one model on one rank, and owns its KV. The model, the back end and the
// collective outlive it. The back end's captured work must not outlive it either: destroy the
// collective before running the same model through another runner.
class Runner {
 public:
  static absl::StatusOr<std::unique_ptr<Runner>> Create(const Setup& setup,
                                                        const MemoryPlan& memory, int rank,
                                                        Model& model, Backend& backend,
                                                        Collective& group);

  // Where samples may save and read distributions.
  void ShareDistributions(Tensor distributions) { distributions_ = distributions; }

  // Returns once the step is done. The leader's results last until the next.
  absl::Status Run(const StepPlan& plan);
  std::span<const Sampled> sampled() const { return sampled_; }
  // For each pool, the rank's slices of each exported page.
  const std::string& exported() const { return exported_; }
  FetchCounts fetches() const;

 private:
  // Device memory that doubles when a step needs more, which soon stops.
  struct Array {
    Buffer memory;
    size_t capacity = 0;
  };

  Runner(KvLayout layout, int rank, Model& model, Backend& backend, Collective& group);

  absl::Status Maintain(const StepPlan& plan, int pool);
  absl::Status Forward(const StepPlan& plan);
  absl::Status Sample(const StepPlan& plan, int rows);
  absl::Status Grow(Array& array, size_t bytes, uint64_t& generation);
  // Uploads `items`, followed by default ones up to `count`.
  template <class T>
  absl::StatusOr<T*> Upload(Array& array, std::vector<T> items, size_t count, uint64_t& generation);

  KvLayout layout_;
  bool leads_;
  Model& model_;
  Backend& backend_;
  Collective& group_;
  std::vector<std::unique_ptr<PagedKv>> pools_;
  std::vector<Batch> batches_;  // Of the last pass, by pool.

  Array rows_;
  Array segments_;
  Array picks_;
  std::vector<Array> tables_;
  Array samples_;
  Array edits_;
  Array results_;
  Tensor distributions_;
  // Captured work holds addresses, so its keys change whenever an array moves.
  uint64_t pass_generation_;
  uint64_t sample_generation_;

  std::vector<Sampled> sampled_;
  std::string exported_;
};

}  // namespace longleaf

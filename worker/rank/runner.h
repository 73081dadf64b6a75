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
  ~Runner();

  // Where samples may save and read distributions.
  void ShareDistributions(Tensor distributions) { distributions_ = distributions; }

  // These queue their work and return, so the next step may be launched before this one is done.
  absl::Status Launch(const StepPlan& plan);
  // Only on the leader, from the last pass's logits, and after the last sampling was collected.
  absl::Status Sample(const SamplePlan& plan);
  Ticket Mark() { return backend_.Mark(); }
  absl::Status Collect(Ticket ticket) { return backend_.Await(ticket, group_); }
  // All four in turn.
  absl::Status Run(const StepPlan& plan, const SamplePlan& samples = {});

  // From Collect until the next Sample.
  std::span<const Sampled> sampled() const { return sampled_; }
  // For each pool, the rank's slices of each exported page.
  const std::string& exported() const { return exported_; }
  FetchCounts fetches() const;

 private:
  // Device memory that doubles when a step needs more, which soon stops.
  struct Array {
    Buffer memory;
    size_t capacity = 0;

    template <class T>
    T* At(size_t offset = 0) const {
      return reinterpret_cast<T*>(memory.get() + offset);
    }
  };

  Runner(KvLayout layout, Model& model, Backend& backend, Collective& group);

  absl::Status Maintain(const StepPlan& plan, int pool);
  absl::Status Forward(const StepPlan& plan);
  absl::Status Grow(Array& array, size_t bytes, uint64_t& generation);
  absl::Status Upload(Array& array, std::span<const std::byte> bytes, uint64_t& generation);

  KvLayout layout_;
  Model& model_;
  Backend& backend_;
  Collective& group_;
  std::vector<std::unique_ptr<PagedKv>> pools_;
  std::vector<Batch> batches_;  // Of the last pass, by pool.

  // The queue's order keeps a step's uploads behind the last step's reads, so one set is enough.
  Array pass_inputs_;
  std::vector<Array> tables_;  // By pool. They last from step to step.
  Array sample_inputs_;
  Array masks_;
  Array results_;
  Tensor distributions_;
  // Captured work holds addresses, so its keys change whenever an array moves.
  uint64_t pass_generation_;
  uint64_t sample_generation_;

  std::vector<Sampled> sampled_;
  std::string exported_;
};

}  // namespace longleaf

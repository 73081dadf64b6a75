// Hopper's matmul for many rows, which keeps the tensor cores busy.
#pragma once

#include <span>

#include "absl/status/statusor.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/matmul/problem.h"

namespace longleaf {

struct PersistentTile {
  int rows;
  int lines;

  // The widest tile's loop would lose registers to one.
  LONGLEAF_SHARED constexpr bool TakesBias() const { return lines < 256; }

  bool operator==(const PersistentTile&) const = default;
};

// Largest first. Four parts need a second set of sums, and so smaller tiles than one part.
inline constexpr PersistentTile kGatedTiles[] = {{128, 256}, {128, 224}, {128, 192},
                                                 {128, 128}, {128, 96},  {64, 64}};
inline constexpr PersistentTile kPlainTiles[] = {{128, 192}, {128, 128}, {128, 96},
                                                 {128, 64},  {64, 96},   {64, 64}};

inline std::span<const PersistentTile> PersistentTiles(bool gated) {
  return gated ? kGatedTiles : kPlainTiles;
}

// No choice here changes a bit of the result.
struct PersistentPlan {
  PersistentTile tile;
  // A pair of blocks has the same lines and different rows; otherwise, the reverse. Experts cannot.
  bool shares_weights;

  // These count what a pair takes at once. With experts, the first is a guess.
  int RowTiles(const MatmulProblem& problem) const;
  int LineTiles(const MatmulProblem& problem) const;

  bool operator==(const PersistentPlan&) const = default;
};

PersistentPlan PlanPersistent(const MatmulProblem& problem, int multiprocessors);

class PersistentMatmul {
 public:
  static absl::StatusOr<PersistentMatmul> Create(CudaDevice& device);

  // Sets scratch aside, if these are experts that the kernel will take.
  absl::Status PrepareFor(const MatrixShape& weights);
  // Whether it can take the problem, and is faster there than the mma.sync kernel.
  bool Takes(const MatmulProblem& problem) const;
  void Queue(const MatmulProblem& problem, const PersistentPlan& plan);

 private:
  explicit PersistentMatmul(CudaDevice& device) : device_(&device) {}

  CudaDevice* device_;
  Buffer scratch_;  // For experts: their tiles, and x in their order.
};

}  // namespace longleaf

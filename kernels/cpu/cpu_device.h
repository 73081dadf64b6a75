#pragma once

#include <algorithm>
#include <span>

#include "kernels/cpu/thread_pool.h"
#include "kernels/cpu/vector_kernels.h"

namespace longleaf {

// What all of one back end's ops run on.
struct CpuDevice {
  DType type;
  const VectorKernels& kernels;
  ThreadPool pool;

  // Runs `body` on each row, in tasks large enough to be worth another thread.
  void ForRows(int rows, absl::FunctionRef<void(int row)> body) {
    constexpr int kTaskRows = 16;
    pool.ParallelFor(CeilDiv(rows, kTaskRows), [&](int task, int /*thread*/) {
      for (int row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); ++row) {
        body(row);
      }
    });
  }

  // Fills `best`, which is no longer than `scores`, with the indices of the highest scores, best
  // first. A tie goes to the lower index.
  void FindBest(std::span<const float> scores, std::span<int32_t> best) const;
};

}  // namespace longleaf

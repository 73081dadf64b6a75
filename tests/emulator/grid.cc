#include "tests/emulator/grid.h"

#include <algorithm>
#include <list>
#include <memory>

#include "tests/emulator/cluster.h"
#include "tests/emulator/state.h"

namespace longleaf::emulator {
namespace {

// A card holds only so many blocks, and each thread here holds a stack. Two clusters stand for a
// dependent kernel, which leaves room for a chain of them.
constexpr size_t kEarlyClusters = 2;
constexpr size_t kMaxEarlyWarps = 128;

size_t early_warps = 0;

class Grid {
 public:
  Grid(const LaunchShape& shape, const std::function<void()>& thread) : kernel_{shape, thread} {}

  // Runs a few clusters until they wait for the previous kernel. Returns whether they have let the
  // next one start.
  bool RunAhead() {
    if (order_.empty() && early_warps < kMaxEarlyWarps) {
      ChooseOrder();
      kernel_.prior_running = true;
      while (early_.size() < kEarlyClusters && next_ < order_.size()) StartEarlyCluster();
    }
    return !early_.empty() && std::ranges::all_of(early_, [](const Cluster& cluster) {
      return std::ranges::all_of(cluster.blocks, &Block::signalled);
    });
  }

  void Run() {
    if (order_.empty()) ChooseOrder();
    kernel_.prior_running = false;
    for (; !early_.empty(); early_.pop_front()) {
      Cluster& cluster = early_.front();
      early_warps -= cluster.order.size();
      cluster.Wake(&kernel_);
      if (!cluster.Run()) cluster.FailAsDeadlocked();
    }
    for (Cluster cluster(kernel_); next_ < order_.size();) {
      cluster.Reset(order_[next_++]);
      if (!cluster.Run()) cluster.FailAsDeadlocked();
    }
    if (kernel_.shape.dependent && !kernel_.awaited_prior) {
      Fail("a dependent kernel never waited, so the next one could overtake the previous one");
    }
  }

 private:
  void ChooseOrder() {
    const dim3 grid = kernel_.shape.grid;
    order_ = SeededOrder(size_t{grid.x} * grid.y * grid.z / kernel_.shape.cluster);
    // The ends of a grid are the likeliest to differ from each other.
    if (kernel_.shape.dependent && order_.size() > 2) {
      std::rotate(order_.begin() + 1, order_.end() - 1, order_.end());
    }
  }

  void StartEarlyCluster() {
    Cluster& cluster = early_.emplace_back(kernel_);
    cluster.Reset(order_[next_++]);
    if (cluster.Run()) return early_.pop_back();
    FinishBoxCopies(cluster);
    early_warps += cluster.order.size();
  }

  Kernel kernel_;
  std::vector<int> order_;  // Of the clusters.
  size_t next_ = 0;
  std::list<Cluster> early_;
};

}  // namespace

Task GridTask(const LaunchShape& shape, const std::function<void()>& thread) {
  const auto grid = std::make_shared<Grid>(shape, thread);
  Task task = {.run = [grid] { grid->Run(); }, .is_kernel = true};
  if (shape.dependent) task.run_ahead = [grid] { return grid->RunAhead(); };
  return task;
}

void AwaitPriorGrid() {
  Kernel& kernel = running_cluster->kernel;
  kernel.awaited_prior = true;
  if (kernel.prior_running) running_cluster->WaitOn(&kernel);
}

void SignalDependents() { RunningBlock().signalled = true; }

}  // namespace longleaf::emulator

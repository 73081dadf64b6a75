// The threads, warps and blocks that run together, for the instructions that are built on them.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "tests/emulator/hopper.h"
#include "tests/emulator/simt.h"
#include "tests/emulator/tma.h"

namespace longleaf::emulator {

inline constexpr size_t kChunk = 16;
inline constexpr int kWarpgroupWarps = 4;
// Shared addresses start here, after what the card keeps for itself.
inline constexpr uint32_t kReservedSmem = 1024;

// A thread's asynchronous operations, which it commits and awaits in groups.
template <class Operation>
class Groups {
 public:
  void Add(const Operation& operation) { operations_.push_back(operation); }
  void Commit() { ends_.push_back(operations_.size()); }

  // How many operations come before the newest `keep` groups.
  size_t Due(size_t keep) const { return ends_.size() > keep ? ends_[ends_.size() - keep - 1] : 0; }
  void Retire(size_t keep) {
    if (ends_.size() <= keep) return;
    const size_t due = Due(keep);
    operations_.erase(operations_.begin(), operations_.begin() + due);
    ends_.erase(ends_.begin(), ends_.end() - keep);
    for (size_t& end : ends_) end -= due;
  }
  void Clear() {
    operations_.clear();
    ends_.clear();
  }

  const std::vector<Operation>& pending() const { return operations_; }

 private:
  std::vector<Operation> operations_;
  std::vector<size_t> ends_;
};

struct AsyncCopy {
  void* shared;
  std::array<char, kChunk> bytes;
};

struct Warp;
struct Block;
struct Cluster;

struct Thread {
  void* stack_pointer;
  Warp* warp;
  int lane;
  uint3 index;
  unsigned mask;  // With `instruction`, what it waits for.
  WarpInstruction instruction;
  bool wgmma_fenced;
  Groups<AsyncCopy> copies;
  Groups<BoxCopy> stores;
  Groups<WgmmaOperands> wgmmas;
  char* stack_top;
};

// Each mask has a bit for each lane.
struct Warp {
  unsigned living;
  unsigned runnable;
  unsigned joined;    // Waiting in a warp-wide instruction.
  unsigned deferred;  // Waiting until no other thread can run.
  Block* block;
  int index;              // In the block.
  int registers;          // Of each thread, if it has called setmaxnreg.
  uint64_t wgmma_digest;  // Of what it has multiplied by.
  void* operands[kLanes];
  Thread threads[kLanes];
};

// Counts the arrivals at the cluster's barrier.
using Arrivals = int;

struct Block {
  uint3 index;
  int rank;  // In the cluster.
  std::vector<Warp*> warps;
  int living;
  Votes arriving;
  Votes released;
  bool signalled;  // Whether it has let dependent kernels start.
  char* smem;
  size_t smem_bytes;
};

// What the clusters of one launch share.
struct Kernel {
  LaunchShape shape;
  std::function<void()> body;
  bool prior_running = false;  // The stream's previous kernel.
  bool awaited_prior = false;
};

struct Waiter {
  const void* object;
  Warp* warp;
  unsigned lanes;
};

struct Cluster {
  explicit Cluster(Kernel& launched);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  ~Cluster();

  // Readies its threads, as those of the grid's cluster `index`.
  void Reset(unsigned index);
  // Runs until all threads have ended, and then returns true, or until none can go on.
  bool Run();
  [[noreturn]] void FailAsDeadlocked() const;

  // Returns to the current thread after Wake(object).
  void WaitOn(const void* object);
  // Returns whether any thread was waiting.
  bool Wake(const void* object);
  bool IsAwaited(const void* object) const;

  Kernel& kernel;
  std::vector<Block> blocks;
  std::vector<Warp*> order;  // The first that can run does.
  int first_lane = 0;
  bool descending = false;
  int living = 0;
  Arrivals arrivals = 0;
  std::vector<Waiter> waiters;
  std::vector<BoxCopy> loads;  // In flight.
};

// Null outside a kernel.
[[gnu::visibility("hidden")]] extern Thread* running_thread;
[[gnu::visibility("hidden")]] extern Cluster* running_cluster;

inline Block& RunningBlock() { return *running_thread->warp->block; }

// Returns once every other thread of the cluster has run as far as it can.
void Defer();

// 0 to count - 1, in the seed's order.
std::vector<int> SeededOrder(size_t count);

// Fails unless the bytes lie in the running block's shared memory, at a multiple of `alignment`.
void CheckShared(const void* pointer, size_t bytes, size_t alignment);

// The same place in the shared memory of the cluster's block `rank`, which must not have ended.
void* InBlock(int rank, const void* shared);

}  // namespace longleaf::emulator

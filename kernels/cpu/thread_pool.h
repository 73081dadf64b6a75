#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace longleaf {

// Persistent threads that spin briefly and then sleep. One thread at a time may start a loop.
class ThreadPool {
 public:
  using Body = absl::FunctionRef<void(int task, int thread)>;

  // `threads` counts the caller, which is thread 0.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(helpers_.size()) + 1; }

  // Runs every task and returns when all are done. Threads take tasks as they become free, so one
  // that is asleep or has lost its core delays nobody.
  void ParallelFor(int tasks, Body body);

 private:
  void Help(int thread);
  void RunTasks(int thread);

  alignas(64) std::atomic<int32_t> unclaimed_ = 0;  // Negative tells the helpers to exit.
  const Body* body_ = nullptr;
  int tasks_ = 0;
  alignas(64) std::atomic<int32_t> unfinished_ = 0;
  std::vector<std::jthread> helpers_;
};

}  // namespace longleaf

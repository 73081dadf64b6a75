#include "kernels/cpu/thread_pool.h"

#include <chrono>

namespace longleaf {
namespace {

// Spins until `ready`, and gives up after about the pause between two steps. Past the first few
// microseconds it yields, since the front end may be waiting for this very core.
template <class Ready>
bool SpinUntil(Ready ready) {
  for (int i = 0; i < 512; ++i) {
    if (ready()) return true;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  const auto limit = std::chrono::steady_clock::now() + std::chrono::microseconds(500);
  while (!ready()) {
    if (std::chrono::steady_clock::now() > limit) return false;
    std::this_thread::yield();
  }
  return true;
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  for (int thread = 1; thread < threads; ++thread) {
    helpers_.emplace_back([this, thread] { Help(thread); });
  }
}

ThreadPool::~ThreadPool() {
  unclaimed_ = -1;
  unclaimed_.notify_all();
}

void ThreadPool::ParallelFor(int tasks, Body body) {
  if (tasks <= 1 || helpers_.empty()) {
    for (int task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  body_ = &body;
  tasks_ = tasks;
  unfinished_.store(tasks, std::memory_order_relaxed);
  unclaimed_ = tasks;
  unclaimed_.notify_all();
  RunTasks(0);
  while (!SpinUntil([&] { return unfinished_ == 0; })) {
    if (const int32_t left = unfinished_; left != 0) unfinished_.wait(left);
  }
}

void ThreadPool::Help(int thread) {
  while (unclaimed_ >= 0) {
    RunTasks(thread);
    if (!SpinUntil([&] { return unclaimed_ != 0; })) unclaimed_.wait(0);
  }
}

void ThreadPool::RunTasks(int thread) {
  // The loop cannot end while a claimed task is unfinished, so its body is safe to read by then.
  for (int32_t left = unclaimed_; left > 0;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    (*body_)(tasks_ - left, thread);
    if (--unfinished_ == 0) unfinished_.notify_one();
    left = unclaimed_;
  }
}

}  // namespace longleaf

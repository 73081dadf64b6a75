#include "coordinator/executor.h"

#include "absl/time/clock.h"

namespace longleaf {

void Executor::Post(Task task) {
  absl::ReleasableMutexLock lock(&mutex_);
  if (stopping_) {
    lock.Release();
    return task();
  }
  tasks_.emplace(Timer(absl::InfinitePast(), ++posted_), std::move(task));
  changed_.Signal();
}

Executor::Timer Executor::PostAt(absl::Time time, Task task) {
  const absl::MutexLock lock(&mutex_);
  const auto added = tasks_.emplace(Timer(time, ++posted_), std::move(task)).first;
  if (added == tasks_.begin()) changed_.SignalAll();
  return added->first;
}

void Executor::Cancel(Timer timer) {
  decltype(tasks_)::node_type task;  // Destroyed outside the lock.
  const absl::MutexLock lock(&mutex_);
  task = tasks_.extract(timer);
}

void Executor::Stop() {
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
    changed_.SignalAll();
  }
  if (thread_.joinable()) thread_.join();
}

void Executor::Work() {
  const absl::MutexLock lock(&mutex_);
  while (true) {
    const absl::Time due = tasks_.empty() ? absl::InfiniteFuture() : tasks_.begin()->first.first;
    if (stopping_ && due != absl::InfinitePast()) return;
    if (due > absl::Now()) {
      changed_.WaitWithDeadline(&mutex_, due);
      continue;
    }
    Task task = std::move(tasks_.extract(tasks_.begin()).mapped());
    mutex_.Unlock();
    std::exchange(task, nullptr)();
    mutex_.Lock();
  }
}

void Strand::Post(std::function<void()> task) {
  const absl::MutexLock lock(&mutex_);
  tasks_.push_back(std::move(task));
  if (std::exchange(running_, true)) return;
  while (!tasks_.empty()) {
    task = std::move(tasks_.front());
    tasks_.pop_front();
    mutex_.Unlock();
    std::exchange(task, nullptr)();
    mutex_.Lock();
  }
  running_ = false;
}

}  // namespace longleaf

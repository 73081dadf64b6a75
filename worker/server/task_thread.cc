#include "worker/server/task_thread.h"

#include <utility>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"

namespace longleaf {

void TaskThread::Post(Task task) {
  const absl::MutexLock lock(&mutex_);
  tasks_.push_back(std::move(task));
  posted_.Signal();
}

void TaskThread::Call(const Task& task) {
  absl::Notification done;
  Post([&] {
    task();
    done.Notify();
  });
  done.WaitForNotification();
}

void TaskThread::Repeat(absl::Duration period, Task task) {
  Post([this, period, task = std::move(task)] {
    repeated_ = task;
    period_ = period;
    next_repeat_ = absl::Now() + period;
  });
}

void TaskThread::Stop() {
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
    posted_.Signal();
  }
  if (thread_.joinable()) thread_.join();
}

void TaskThread::Run() {
  std::vector<Task> batch;
  for (bool last = false; !last;) {
    {
      const absl::MutexLock lock(&mutex_);
      if (tasks_.empty() && !stopping_) posted_.WaitWithDeadline(&mutex_, next_repeat_);
      batch.swap(tasks_);
      last = stopping_;
    }
    for (Task& task : batch) std::exchange(task, nullptr)();
    batch.clear();
    if (const absl::Time now = absl::Now(); now >= next_repeat_) {
      next_repeat_ = now + period_;
      repeated_();
    }
  }
}

}  // namespace longleaf

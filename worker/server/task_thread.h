#pragma once

#include <functional>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace longleaf {

// A thread that runs tasks in the order in which they were posted. Any thread may post.
class TaskThread {
 public:
  using Task = std::function<void()>;

  TaskThread() = default;
  ~TaskThread() { Stop(); }

  void Post(Task task);
  // Posts and waits. Not from the thread itself, nor after Stop.
  void Call(const Task& task);
  // Waits for the tasks posted so far.
  void Flush() {
    Call([] {});
  }
  // From now on, also runs `task` about once in each `period`.
  void Repeat(absl::Duration period, Task task);
  // Runs what has been posted and ends the thread. Later tasks never run.
  void Stop();

 private:
  void Run();

  absl::Mutex mutex_;
  absl::CondVar posted_;
  std::vector<Task> tasks_;
  bool stopping_ = false;

  // The thread's own.
  Task repeated_;
  absl::Duration period_;
  absl::Time next_repeat_ = absl::InfiniteFuture();

  std::thread thread_{[this] { Run(); }};
};

}  // namespace longleaf

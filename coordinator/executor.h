// Where the coordinator's work runs. Any thread may post.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <thread>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace longleaf {

// A thread that runs tasks in order of time.
class Executor {
 public:
  using Task = std::function<void()>;
  using Timer = std::pair<absl::Time, uint64_t>;

  Executor() = default;
  ~Executor() { Stop(); }

  // After Stop, runs the task on the calling thread.
  void Post(Task task);
  // The task is dropped if the executor stops first.
  Timer PostAt(absl::Time time, Task task);
  // Does nothing if the task has begun.
  void Cancel(Timer timer);

  // Runs the tasks from Post that remain, and joins the thread.
  void Stop();

 private:
  void Work();

  absl::Mutex mutex_;
  absl::CondVar changed_;
  std::map<Timer, Task> tasks_;
  uint64_t posted_ = 0;
  bool stopping_ = false;
  std::thread thread_{[this] { Work(); }};
};

// Runs tasks one at a time, on the thread that posts to it while it is idle. State that only a
// strand touches needs no lock, and a task may call out to code that posts another.
class Strand {
 public:
  // The caller keeps the strand alive until this returns.
  void Post(std::function<void()> task);

 private:
  absl::Mutex mutex_;
  std::deque<std::function<void()>> tasks_;
  bool running_ = false;
};

}  // namespace longleaf

#pragma once

#include <functional>
#include <future>
#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/fair_share.h"
#include "worker/engine/sequence.h"

namespace longleaf {

// All that the engine's thread shares with others: work coming in, and statistics going out.
class Mailbox {
 public:
  using Task = std::function<void()>;
  struct Mail {
    std::vector<std::unique_ptr<Sequence>> arrivals;
    std::vector<Task> tasks;
    absl::Status closed;  // Not OK in the last mail.
  };

  explicit Mailbox(int max_queue) : max_queue_(max_queue) {}

  // For any thread. After Close, these fail with UNAVAILABLE.

  absl::Status Deliver(std::unique_ptr<Sequence> sequence);
  absl::Status Post(Task task);
  // Posts `call`, which returns a Status or a StatusOr, and waits for its result.
  template <class Call>
  auto Ask(Call call) -> decltype(call()) {
    const auto task = std::make_shared<std::packaged_task<decltype(call())()>>(std::move(call));
    auto result = task->get_future();
    if (absl::Status posted = Post([task] { (*task)(); }); !posted.ok()) return posted;
    return result.get();
  }
  void Close(const absl::Status& reason);
  EngineStats stats() const;

  // For the engine's thread.

  // If there is no mail, waits for some until `deadline`.
  Mail Take(absl::Time deadline);
  // These count every arrival taken so far.
  void Publish(const EngineStats& stats, FairShare waiting);

 private:
  const int max_queue_;
  mutable absl::Mutex mutex_;
  Mail mail_ ABSL_GUARDED_BY(mutex_);
  EngineStats stats_ ABSL_GUARDED_BY(mutex_);
  FairShare waiting_ ABSL_GUARDED_BY(mutex_);  // Arrivals included.
};

}  // namespace longleaf

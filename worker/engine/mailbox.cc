#include "worker/engine/mailbox.h"

#include "base/status.h"

namespace longleaf {

absl::Status Mailbox::Deliver(std::unique_ptr<Sequence> sequence) {
  const absl::MutexLock lock(&mutex_);
  if (!mail_.closed.ok()) return absl::UnavailableError(mail_.closed.message());
  // Every request passes through the queue, so even the smallest has one place.
  if (Waiting() >= std::max(1, max_queue_)) {
    return absl::ResourceExhaustedError(
        Cat("the queue is full with ", Waiting(), " waiting; retry later or raise --max-queue"));
  }
  mail_.arrivals.push_back(std::move(sequence));
  return absl::OkStatus();
}

absl::Status Mailbox::Post(Task task) {
  const absl::MutexLock lock(&mutex_);
  if (!mail_.closed.ok()) return absl::UnavailableError(mail_.closed.message());
  mail_.tasks.push_back(std::move(task));
  return absl::OkStatus();
}

void Mailbox::Close(const absl::Status& reason) {
  const absl::MutexLock lock(&mutex_);
  mail_.closed.Update(reason);
}

EngineStats Mailbox::stats() const {
  const absl::MutexLock lock(&mutex_);
  EngineStats stats = stats_;
  stats.waiting = Waiting();
  return stats;
}

Mailbox::Mail Mailbox::Take(absl::Time deadline) {
  const auto has_mail = [](Mail* mail) {
    return !mail->arrivals.empty() || !mail->tasks.empty() || !mail->closed.ok();
  };
  const absl::MutexLock lock(&mutex_);
  if (deadline != absl::InfinitePast()) {
    mutex_.AwaitWithDeadline(absl::Condition(+has_mail, &mail_), deadline);
  }
  stats_.waiting = Waiting();
  return std::exchange(mail_, {.closed = mail_.closed});
}

void Mailbox::Publish(const EngineStats& stats) {
  const absl::MutexLock lock(&mutex_);
  stats_ = stats;
}

int Mailbox::Waiting() const { return stats_.waiting + static_cast<int>(mail_.arrivals.size()); }

}  // namespace longleaf

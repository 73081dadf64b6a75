#include "worker/engine/mailbox.h"

#include "base/status.h"

namespace longleaf {

absl::Status Mailbox::Deliver(std::unique_ptr<Sequence> sequence) {
  const absl::MutexLock lock(&mutex_);
  if (!mail_.closed.ok()) return absl::UnavailableError(mail_.closed.message());
  if (!waiting_.Admits(sequence->request.tenant, max_queue_)) {
    return absl::ResourceExhaustedError(Cat("the queue is full with ", waiting_.total(),
                                            " waiting; retry later or raise --max-queue"));
  }
  waiting_.Add(sequence->request.tenant, +1);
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
  stats.waiting = waiting_.total();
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
  return std::exchange(mail_, {.closed = mail_.closed});
}

void Mailbox::Publish(const EngineStats& stats, FairShare waiting) {
  const absl::MutexLock lock(&mutex_);
  stats_ = stats;
  waiting_ = std::move(waiting);
  for (const auto& sequence : mail_.arrivals) waiting_.Add(sequence->request.tenant, +1);
}

}  // namespace longleaf

#include "worker/server/member.h"

#include <grpcpp/health_check_service_interface.h>

#include <algorithm>
#include <cstdlib>

#include "absl/time/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "worker/server/metrics.h"

namespace longleaf {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(50);

}  // namespace

Member::Member(WorkerOptions options, MemberOptions member)
    : options_(std::move(options)),
      member_(std::move(member)),
      metrics_(std::make_shared<GroupMetrics>(member_.rank.value_or(0) == 0)) {}

void Member::Start(grpc::HealthCheckServiceInterface& health) {
  if (member_.metrics) member_.metrics->Add(member_.group, metrics_);
  loop_.Call([&] {
    health_ = &health;
    SetReadiness(absl::UnavailableError("loading the model"));
    health_->SetServingStatus(kLivenessService, true);
    Load();
  });
  loop_.Repeat(kTick, [this] {
    CheckReformDeadline();
    if (!ended_) Tick();
  });
  abort_timer_.Repeat(kTick, [this] { CheckAbortDeadline(); });
}

void Member::Drain(absl::Duration grace) {
  loop_.Post([this, grace] { Leave(absl::OkStatus(), grace); });
}

absl::Status Member::WaitUntilReady() {
  const auto settled = [this] { return was_ready_ || ended_; };
  const absl::MutexLock lock(&mutex_, absl::Condition(&settled));
  if (was_ready_) return absl::OkStatus();
  return outcome_->ok() ? absl::CancelledError("stopped before the group had formed") : *outcome_;
}

absl::Status Member::Wait() {
  const absl::MutexLock lock(&mutex_, absl::Condition(&ended_));
  return *outcome_;
}

absl::Status Member::readiness() const {
  const absl::MutexLock lock(&mutex_);
  return readiness_;
}

void Member::BeginTerm() {
  in_term_ = true;
  failure_ = absl::OkStatus();
}

void Member::NoteFormed() {
  formed_ = true;
  reform_deadline_ = absl::InfiniteFuture();
  Log(member_.listen.empty() ? Severity::kDebug : Severity::kInfo, "group formed",
      {{"group", member_.group}, {"ranks", options_.ranks}});
}

void Member::Break(const absl::Status& reason) {
  if (!in_term_) return;
  if (!leaving() && !absl::IsUnavailable(reason)) outcome_ = reason;
  if (broken()) return;
  failure_ = reason;
  formed_ = false;
  reform_deadline_ = std::min(reform_deadline_, absl::Now() + member_.reform_timeout);
  // Whoever waits for the member reports a fault that ends it.
  if (!leaving()) {
    Log(Severity::kWarning, "group broke up", {{"group", member_.group}, {"reason", reason}});
  }
  // To everyone else it is a reason to go elsewhere, whatever it is here.
  const absl::Status unavailable = absl::UnavailableError(reason.message());
  SetReadiness(unavailable);
  {
    const absl::MutexLock lock(&mutex_);
    abort_deadline_ = absl::Now() + member_.abort_timeout;
  }
  Abort(unavailable);
}

void Member::EndTerm() {
  in_term_ = false;
  {
    const absl::MutexLock lock(&mutex_);
    abort_deadline_ = absl::InfiniteFuture();
  }
  if (leaving()) End();
}

void Member::Leave(const absl::Status& outcome, absl::Duration grace) {
  if (ended_) return;
  if (!leaving()) outcome_ = outcome;
  if (!in_term_) return End();
  if (formed_ && grace > absl::ZeroDuration()) return WindDown(grace);
  Break(absl::UnavailableError("the worker is stopping"));
}

void Member::SetReadiness(const absl::Status& readiness) {
  if (readiness == readiness_) return;
  health_->SetServingStatus("", readiness.ok());
  health_->SetServingStatus(kReadinessService, readiness.ok());
  metrics_->SetReady(readiness.ok());
  OnReadiness(readiness);
  const absl::MutexLock lock(&mutex_);
  readiness_ = readiness;
  was_ready_ |= readiness.ok();
}

void Member::CheckAbortDeadline() {
  const absl::MutexLock lock(&mutex_);
  if (absl::Now() <= abort_deadline_) return;
  Log(Severity::kError, "exiting, since a step goes on after its group was aborted",
      {{"group", member_.group}, {"reason", readiness_}});
  std::_Exit(EXIT_FAILURE);
}

void Member::CheckReformDeadline() {
  if (absl::Now() > reform_deadline_ && !leaving()) {
    Leave(absl::UnavailableError(Cat("the group did not form again within ",
                                     absl::FormatDuration(member_.reform_timeout), ": ",
                                     readiness_.message())));
  }
}

void Member::End() {
  SetReadiness(absl::UnavailableError("the worker has stopped"));
  health_->SetServingStatus(kLivenessService, outcome_->ok());
  OnEnd();
  const absl::MutexLock lock(&mutex_);
  ended_ = true;
}

}  // namespace longleaf

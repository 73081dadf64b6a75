// The life of a leader or a follower. It loads its ranks, and then serves one term after another: a
// term runs from an attempt to form the group until the ranks' threads have come back from it.
//
// All decisions are taken on one thread, the loop, which never waits for a step.
#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "worker/server/group_metrics.h"
#include "worker/server/task_thread.h"
#include "worker/server/worker.h"

namespace grpc {
class HealthCheckServiceInterface;
class ServerBuilder;
}  // namespace grpc

namespace longleaf {

// Any thread may call the public methods. The others belong to the loop.
class Member {
 public:
  virtual ~Member() = default;

  void Start(grpc::HealthCheckServiceInterface& health);
  void Drain(absl::Duration grace);
  // As Worker's.
  absl::Status WaitUntilReady();
  absl::Status Wait();
  absl::Status readiness() const;
  // Comes after Wait and the server's shutdown, and before the destructor.
  void StopLoop() { loop_.Stop(); }

 protected:
  Member(WorkerOptions options, MemberOptions member);

  virtual void Load() = 0;
  // Many times a second, until the member has ended.
  virtual void Tick() = 0;
  // Sees to it that the term breaks within `grace`, and sooner if no stream is left.
  virtual void WindDown(absl::Duration grace) = 0;
  // Makes the ranks' threads come back.
  virtual void Abort(const absl::Status& reason) = 0;
  virtual void OnReadiness(const absl::Status& /*readiness*/) {}
  virtual void OnEnd() = 0;

  void BeginTerm();
  void NoteFormed();
  // After UNAVAILABLE the group forms again. Any other code is a fault of this process, and ends
  // the member, even if the term has already broken.
  void Break(const absl::Status& reason);
  void EndTerm();
  // Ends the member with `outcome` once the term is over.
  void Leave(const absl::Status& outcome, absl::Duration grace = absl::ZeroDuration());
  void SetReadiness(const absl::Status& readiness);

  bool in_term() const { return in_term_; }
  bool broken() const { return !failure_.ok(); }
  bool formed() const { return formed_; }
  bool leaving() const { return outcome_.has_value(); }

  const WorkerOptions options_;
  const MemberOptions member_;
  const std::shared_ptr<GroupMetrics> metrics_;
  TaskThread loop_;

 private:
  void CheckReformDeadline();
  void CheckAbortDeadline();
  void End();

  grpc::HealthCheckServiceInterface* health_ = nullptr;
  bool in_term_ = false;
  bool formed_ = false;
  absl::Status failure_;
  absl::Time reform_deadline_ = absl::InfiniteFuture();
  std::optional<absl::Status> outcome_;

  // The loop writes these.
  mutable absl::Mutex mutex_;
  absl::Status readiness_ = absl::UnavailableError("starting");
  bool was_ready_ = false;
  bool ended_ = false;
  absl::Time abort_deadline_ = absl::InfiniteFuture();

  TaskThread abort_timer_;  // Its own thread, since an abort itself may block the loop.
};

// Rank 0, and with no MemberOptions::rank all the others too. Registers its services.
std::unique_ptr<Member> MakeLeader(const WorkerOptions& options, const MemberOptions& member,
                                   grpc::ServerBuilder& builder);
absl::StatusOr<std::unique_ptr<Member>> MakeFollower(const WorkerOptions& options,
                                                     const MemberOptions& member);

}  // namespace longleaf

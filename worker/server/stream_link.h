// A Link between processes: one call of Ranks.Join, which also carries the group's own affairs.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "proto/rank.grpc.pb.h"
#include "worker/rank/link.h"

namespace longleaf {

using internal::RankMessage;

// What the two ends share. A step plan leaves on the sender's own thread, and gRPC's thread hands
// it straight to the receiver's. When the other end goes, for whatever reason, calls here fail with
// UNAVAILABLE.
class StreamLink : public Link {
 public:
  // Called on gRPC's threads, never after Close has returned. They must not call the link.
  struct Handlers {
    std::function<void(RankMessage)> on_control;  // Anything but a payload.
    std::function<void(absl::Status)> on_lost;    // As the other end or gRPC put it.
  };

  // Starts to read. Called once.
  void Listen(Handlers handlers);
  // Any thread may call.
  void SendControl(RankMessage message);

  absl::Status Send(std::string message) final;
  absl::StatusOr<std::string> Receive() final;
  void Close(const absl::Status& reason) final;

 protected:
  // For gRPC's reactions.
  void Received();
  void Written(bool ok);
  void Lose(const absl::Status& cause);
  void Silence();

  // Called with the mutex held.
  virtual void Read(RankMessage* message) = 0;
  virtual void Write(const RankMessage* message) = 0;
  virtual void Hangup(const absl::Status& reason) = 0;
  void Enqueue(RankMessage message);

  bool silent_ = false;  // No read or write may start any more. Under the mutex.

 private:
  void Fail(const absl::Status& reason);

  absl::Mutex mutex_;
  absl::CondVar changed_;
  Handlers handlers_;
  RankMessage incoming_;
  std::deque<std::string> inbox_;
  std::deque<RankMessage> outbox_;  // The first is being written.
  absl::Status status_;
};

// The leader's end. It keeps itself alive until gRPC has done with it.
class LinkToFollower final : public StreamLink,
                             public grpc::ServerBidiReactor<RankMessage, RankMessage> {
 public:
  static std::shared_ptr<LinkToFollower> Accept();

 private:
  void Read(RankMessage* message) override { StartRead(message); }
  void Write(const RankMessage* message) override { StartWrite(message); }
  void Hangup(const absl::Status& reason) override;

  void OnReadDone(bool ok) override;
  void OnWriteDone(bool ok) override { Written(ok); }
  void OnDone() override { self_.reset(); }

  std::shared_ptr<LinkToFollower> self_;
};

// A follower's end.
class LinkToLeader final : public StreamLink,
                           private grpc::ClientBidiReactor<RankMessage, RankMessage> {
 public:
  LinkToLeader(internal::Ranks::Stub& stub, Handlers handlers);
  // Gives the leader up to a second to hear why the link was closed.
  ~LinkToLeader() override;

 private:
  void Read(RankMessage* message) override { StartRead(message); }
  void Write(const RankMessage* message) override { StartWrite(message); }
  void Hangup(const absl::Status& reason) override;

  void OnReadDone(bool ok) override;
  void OnWriteDone(bool ok) override { Written(ok); }
  void OnDone(const grpc::Status& status) override;

  grpc::ClientContext context_;
  absl::Notification done_;
};

}  // namespace longleaf

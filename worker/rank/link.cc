#include "worker/rank/link.h"

#include <array>
#include <deque>

#include "absl/synchronization/mutex.h"
#include "base/status.h"

namespace longleaf {
namespace {

struct Pipes {
  absl::Mutex mutex;
  absl::CondVar changed;
  std::array<std::deque<std::string>, 2> inboxes;
  absl::Status status;
};

class ThreadLink final : public Link {
 public:
  ThreadLink(std::shared_ptr<Pipes> pipes, int end) : pipes_(std::move(pipes)), end_(end) {}
  ~ThreadLink() override { Close(absl::UnavailableError("the other rank has stopped")); }

  absl::Status Send(std::string message) override {
    const absl::MutexLock lock(&pipes_->mutex);
    RETURN_IF_ERROR(pipes_->status);
    pipes_->inboxes[1 - end_].push_back(std::move(message));
    pipes_->changed.SignalAll();
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> Receive() override {
    const absl::MutexLock lock(&pipes_->mutex);
    std::deque<std::string>& inbox = pipes_->inboxes[end_];
    while (inbox.empty() && pipes_->status.ok()) pipes_->changed.Wait(&pipes_->mutex);
    if (inbox.empty()) return pipes_->status;
    std::string message = std::move(inbox.front());
    inbox.pop_front();
    return message;
  }

  void Close(const absl::Status& reason) override {
    const absl::MutexLock lock(&pipes_->mutex);
    pipes_->status.Update(reason);
    pipes_->changed.SignalAll();
  }

 private:
  std::shared_ptr<Pipes> pipes_;
  int end_;
};

}  // namespace

std::pair<std::unique_ptr<Link>, std::unique_ptr<Link>> LinkThreads() {
  auto pipes = std::make_shared<Pipes>();
  return {std::make_unique<ThreadLink>(pipes, 0), std::make_unique<ThreadLink>(pipes, 1)};
}

Exchange LeaderExchange(std::vector<Link*> followers) {
  return [followers = std::move(followers)](
             std::string message) -> absl::StatusOr<std::vector<std::string>> {
    std::vector<std::string> all = {std::move(message)};
    for (Link* follower : followers) {
      ASSIGN_OR_RETURN(all.emplace_back(), follower->Receive());
    }
    for (Link* follower : followers) {
      for (const std::string& each : all) RETURN_IF_ERROR(follower->Send(each));
    }
    return all;
  };
}

Exchange FollowerExchange(Link& leader, int ranks) {
  return [&leader, ranks](std::string message) -> absl::StatusOr<std::vector<std::string>> {
    RETURN_IF_ERROR(leader.Send(std::move(message)));
    std::vector<std::string> all(ranks);
    for (std::string& each : all) {
      ASSIGN_OR_RETURN(each, leader.Receive());
    }
    return all;
  };
}

}  // namespace longleaf

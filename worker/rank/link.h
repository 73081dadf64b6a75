// The control plane between a leader and one follower.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/collective.h"

namespace longleaf {

// Carries messages whole and in order. One thread sends and receives; any may close.
class Link {
 public:
  // The leader never sends more than this at once, nor does a follower.
  static constexpr size_t kMaxMessageBytes = size_t{512} << 20;

  virtual ~Link() = default;

  // Does not wait for the other end to read.
  virtual absl::Status Send(std::string message) = 0;
  virtual absl::StatusOr<std::string> Receive() = 0;
  // Makes waiting and later calls fail, at both ends.
  virtual void Close(const absl::Status& reason) = 0;
};

// The two ends of a link between threads. Destroying either closes it.
std::pair<std::unique_ptr<Link>, std::unique_ptr<Link>> LinkThreads();

// The two sides of an Exchange. The links outlive it.
Exchange LeaderExchange(std::vector<Link*> followers);
Exchange FollowerExchange(Link& leader, int ranks);

}  // namespace longleaf

#include "worker/server/place.h"

#include "base/status.h"
#include "worker/options.h"

namespace longleaf {

absl::Status CheckPlace(int ranks, std::optional<int> rank, std::string_view leader) {
  if (ranks < 1 || ranks > kMaxRanks) {
    return InvalidArgument("--tp is ", ranks, "; it must be from 1 to ", kMaxRanks);
  }
  if (!rank) return leader.empty() ? absl::OkStatus() : InvalidArgument("--leader needs --rank");
  if (*rank < 0 || *rank >= ranks) {
    return InvalidArgument("--rank is ", *rank, "; with --tp ", ranks, " it must be from 0 to ",
                           ranks - 1);
  }
  if (*rank > 0 && leader.empty()) {
    return InvalidArgument("rank ", *rank, " needs --leader, the host:port of rank 0");
  }
  return absl::OkStatus();
}

}  // namespace longleaf

#include "kernels/cuda/roll_call.h"

#include <algorithm>

#include "base/status.h"

namespace longleaf {
namespace {

constexpr absl::Duration kInterval = absl::Milliseconds(100);
// The first byte of what ranks exchange. The message or the error follows.
constexpr char kWell = '+';
constexpr char kUnavailable = '?';  // The group may form at the next attempt.
constexpr char kFailed = '-';
constexpr char kWaiting[] = "waiting";
constexpr char kFinished[] = "finished";

std::string Encode(const absl::StatusOr<std::string>& message) {
  if (message.ok()) return kWell + *message;
  return (absl::IsUnavailable(message.status()) ? kUnavailable : kFailed) +
         std::string(message.status().message());
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ExchangeOrFail(
    const Exchange& exchange, const absl::StatusOr<std::string>& message) {
  absl::StatusOr<std::vector<std::string>> all = exchange(Encode(message));
  RETURN_IF_ERROR(message.status());
  RETURN_IF_ERROR(all.status());
  for (size_t rank = 0; rank < all->size(); ++rank) {
    std::string& each = (*all)[rank];
    const char kind = each[0];
    each.erase(0, 1);
    if (kind != kUnavailable && kind != kFailed) continue;
    const std::string why = Cat("rank ", rank, " cannot join: ", each);
    return kind == kFailed ? absl::FailedPreconditionError(why) : absl::UnavailableError(why);
  }
  return all;
}

absl::Status RollCall::Poll() {
  if (!outcome_ && absl::Now() - last_round_ >= kInterval) HoldRound(kWaiting);
  return outcome_.value_or(absl::OkStatus());
}

absl::Status RollCall::Finish(const absl::Status& own) {
  while (!outcome_) own.ok() ? HoldRound(kFinished) : HoldRound(own);
  return *outcome_;
}

void RollCall::HoldRound(const absl::StatusOr<std::string>& state) {
  const absl::StatusOr<std::vector<std::string>> states = ExchangeOrFail(exchange_, state);
  last_round_ = absl::Now();
  if (!states.ok() || std::ranges::count(*states, kFinished) == std::ssize(*states)) {
    outcome_ = states.status();
  }
}

}  // namespace longleaf

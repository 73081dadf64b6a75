// How ranks that are forming a group learn that another has failed or vanished. NCCL would only go
// on waiting for it, but the control plane fails an exchange with a rank that it has lost.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "kernels/collective.h"

namespace longleaf {

// An exchange in which any rank's error is every rank's.
absl::StatusOr<std::vector<std::string>> ExchangeOrFail(const Exchange& exchange,
                                                        const absl::StatusOr<std::string>& message);

// Rounds go on until all ranks have finished or one has failed, so all take part in as many.
class RollCall {
 public:
  explicit RollCall(Exchange exchange) : exchange_(std::move(exchange)) {}

  // For every loop that waits for other ranks. Holds a round if one is due.
  absl::Status Poll();
  // Tells the others how this rank has fared, and waits for them.
  absl::Status Finish(const absl::Status& own);

 private:
  void HoldRound(const absl::StatusOr<std::string>& state);

  const Exchange exchange_;
  absl::Time last_round_ = absl::Now();
  std::optional<absl::Status> outcome_;
};

}  // namespace longleaf

// What tests may set and read in the stand-in for NCCL. Any thread may call.
#pragma once

#include <atomic>

namespace longleaf::emulator {

// Each holds for as long as it is set.
struct NcclFaults {
  std::atomic<bool> block_aborts = false;  // ncclCommAbort neither aborts nor returns.
  std::atomic<bool> stall_calls = false;   // Ops stay ncclInProgress.
  std::atomic<int> stalled_polls = 0;      // How often that has been the answer.
};

NcclFaults& CurrentNcclFaults();

// Those neither aborted nor destroyed.
int CountCommunicators();

}  // namespace longleaf::emulator

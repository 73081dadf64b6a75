// The check at start-up that Hopper's kernels give the portable ones' bits on this very card.
#pragma once

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "kernels/cuda/device.h"

namespace longleaf {

// Runs a few small cases with both sets, and leaves device.hopper() true if no bit differs. If one
// does, or the driver refuses a kernel, it logs a warning and leaves it false.
//
// A kernel that traps spoils the GPU for this process, which is an error. One that hangs cannot be
// stopped, so after `patience` a warning says how to do without it.
absl::Status UseHopperKernelsIfTheyPass(CudaDevice& device,
                                        absl::Duration patience = absl::Seconds(10));

}  // namespace longleaf

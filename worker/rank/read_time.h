// About how long a prompt takes, from arithmetic alone.
#pragma once

#include "worker/rank/memory_plan.h"

namespace longleaf {

// Of one rank, in a second.
struct RankSpeed {
  double flops = 0;      // In large matmuls.
  double bus_bytes = 0;  // From the host tier to the device.
};

// For a prompt that is alone and finds nothing cached. The ranks' exchanges are not counted.
double SecondsToRead(const Setup& setup, const MemoryPlan& memory, AttentionMode mode, int tokens,
                     RankSpeed speed);

}  // namespace longleaf

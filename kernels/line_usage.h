// How both back ends rank the lines of the cache of retrieved slices.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/tensor.h"

namespace longleaf {

// A count of uses in which old ones fade. All zeros is a line that has never been used.
struct LineUsage {
  // A use counts e times less after this many steps. On real text this misses a little less often
  // than evicting by recency alone.
  static constexpr float kMemorySteps = 64;

  uint32_t step;  // Of the last use.
  float count;

  LONGLEAF_SHARED float CountAt(uint32_t now) const {
    return count * expf(-static_cast<float>(now - step) / kMemorySteps);
  }
  LONGLEAF_SHARED void Use(uint32_t now) { *this = {now, CountAt(now) + 1}; }
};

}  // namespace longleaf

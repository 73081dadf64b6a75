#include "kernels/batch.h"

#include <algorithm>
#include <bit>

#include "kernels/sampling.h"

namespace longleaf {

void Batch::Survey(const AttentionRule& rule, std::span<const Segment> host_segments) {
  short_segments = true;
  retrieves = skims = false;
  retrieval_context = 0;
  least_chain_end = INT32_MAX;
  for (const Segment& segment : host_segments) {
    short_segments &= segment.rows <= kMaxTreeNodes;
    skims |= rule.For(segment.read).skims();
    if (!rule.For(segment.read).retrieves()) continue;
    retrieves = true;
    const int end = segment.committed + segment.rows;
    retrieval_context = std::max(retrieval_context, end);
    if (segment.rows > kMaxTreeNodes) least_chain_end = std::min(least_chain_end, end);
  }
  if (!short_segments || !retrieves) return;
  // Such steps are captured, so they keep to a few values.
  constexpr unsigned kLeastContext = 8192;
  retrieval_context =
      static_cast<int>(std::bit_ceil(std::max<unsigned>(retrieval_context, kLeastContext)));
}

uint64_t Batch::Key() const {
  const int flags = int{short_segments} << 2 | int{retrieves} << 1 | int{skims};
  return Mix(Mix(Mix(row_count, flags), retrieval_context), filled_count);
}

}  // namespace longleaf

#include "kernels/cpu/cpu_device.h"

#include <cmath>

namespace longleaf {

void CpuDevice::FindBest(std::span<const float> scores, std::span<int32_t> best) const {
  const int wanted = static_cast<int>(best.size());
  const int count = static_cast<int>(scores.size());
  if (wanted == 0) return;
  const auto value = [&](int i) { return std::isnan(scores[i]) ? -INFINITY : scores[i]; };
  const auto insert = [&](int index, int place) {
    for (; place > 0 && scores[index] > value(best[place - 1]); --place) {
      best[place] = best[place - 1];
    }
    best[place] = index;
  };
  for (int i = 0; i < wanted; ++i) insert(i, i);
  // Few scores beat the worst one kept, so the time goes into a vector scan.
  for (int i = wanted;
       (i = kernels.find_above(scores.data(), i, count, value(best.back()))) < count; ++i) {
    insert(i, wanted - 1);
  }
}

}  // namespace longleaf

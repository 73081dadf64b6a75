#include "kernels/cpu/kv_pools.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/cpu/machine.h"

namespace longleaf {
namespace {

// Stores of half a word, since another thread may be writing the other half.
using Half [[gnu::may_alias]] = uint16_t;

Half* FirstChannel(const ValuePlane& plane, int key) {
  return reinterpret_cast<Half*>(plane.data + key / 2 * 2 * plane.words) + key % 2;
}

}  // namespace

void ValuePlane::Read(int key, Word* to) const {
  if (!paired) return static_cast<void>(std::copy_n(data + key * words, words, to));
  const Half* from = FirstChannel(*this, key);
  for (int i = 0, count = 2 * words; i < count; ++i) reinterpret_cast<Half*>(to)[i] = from[2 * i];
}

void ValuePlane::Write(int key, const Word* from) const {
  if (!paired) return static_cast<void>(std::copy_n(from, words, data + key * words));
  Half* to = FirstChannel(*this, key);
  for (int i = 0, count = 2 * words; i < count; ++i) {
    to[2 * i] = reinterpret_cast<const Half*>(from)[i];
  }
}

void ValuePlane::ClearRest(int key) const {
  const int end = RoundUp(key, kStripKeys);
  if (paired && key % 2 == 1) {
    constexpr Word kZeros[kMaxHeadWords] = {};
    Write(key++, kZeros);
  }
  std::fill(data + key * words, data + end * words, 0);
}

absl::StatusOr<KvPools> KvPools::Create(const KvShape& shape, const KvCapacity& capacity) {
  KvPools pools;
  pools.shape_ = shape;
  pools.words_ = shape.head_size * SizeOf(shape.type) / static_cast<int>(sizeof(Word));
  pools.page_ids_ = RoundUp(capacity.page_ids, kStripKeys);
  ASSIGN_OR_RETURN(pools.device_, MapMemory(capacity.device_pages * shape.DevicePageBytes()));
  ASSIGN_OR_RETURN(pools.host_, MapMemory(capacity.host_pages * shape.HostPageBytes()));
  ASSIGN_OR_RETURN(pools.summaries_,
                   MapMemory(shape.SummaryBytes() * shape.slices * pools.page_ids_));
  return pools;
}

}  // namespace longleaf

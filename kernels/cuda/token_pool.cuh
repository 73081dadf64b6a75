// Selection among one row's logits by a whole block, without sorting. All its threads make the same
// calls, and get the same results.
#pragma once

#include "kernels/cuda/block.cuh"

namespace longleaf {

// Orders tokens by a score, ties going to the lower id.
using Standing = uint64_t;
inline constexpr Standing kNobody = 0;

__device__ inline Standing StandingOf(int token, float score) {
  return uint64_t{KeyOf(score)} << 32 | ~static_cast<uint32_t>(token);
}
// -1 for kNobody.
__device__ inline int TokenOf(Standing standing) { return static_cast<int>(~standing); }
__device__ inline float ScoreOf(Standing standing) {
  return standing == kNobody ? -INFINITY : ValueOf(standing >> 32);
}

struct Higher {
  __device__ Standing operator()(Standing a, Standing b) const { return a > b ? a : b; }
};
struct Lower {
  __device__ Standing operator()(Standing a, Standing b) const { return a < b ? a : b; }
};

// Calls visit(index, value) for this thread's share of an aligned row, always in the same order.
template <class Visit>
__device__ __forceinline__ void ForEachInRow(const float* row, int size, Visit visit) {
  const auto* quads = reinterpret_cast<const float4*>(row);
  const int count = size / 4;
  const int threads = blockDim.x;
  int i = threadIdx.x;
  if (i < size % 4) visit(count * 4 + i, row[count * 4 + i]);
  float4 next = i < count ? quads[i] : float4{};
  for (; i < count; i += threads) {
    const float4 quad = next;
    if (i + threads < count) next = quads[i + threads];
    visit(4 * i, quad.x);
    visit(4 * i + 1, quad.y);
    visit(4 * i + 2, quad.z);
    visit(4 * i + 3, quad.w);
  }
}

// The tokens still in play: the whole row, or a list in shared memory once few enough are left. The
// list only saves time, and its order varies, so all that is computed over it is a maximum or a sum
// of integers. Functions of a token take its id and its clean logit.
class TokenPool {
 public:
  static constexpr int kMaxListed = 3584;
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;

  struct Shared {
    ReduceScratch reduce;
    struct alignas(8) {
      int token;
      float logit;
    } list[kMaxListed];
    // 64-bit sums in halves, because shared memory has no native 64-bit atomic addition.
    uint32_t low[kBins];
    uint32_t high[kBins];
    uint64_t target_left;
    int bin;
    int listed;
  };

  __device__ TokenPool(const float* logits, int size, Shared& shared)
      : logits_(logits), size_(size), shared_(shared) {}

  __device__ int size() const { return size_; }

  template <class Visit>
  __device__ __forceinline__ void ForEach(Visit visit) const {
    if (listed_ > kMaxListed) {
      return ForEachInRow(logits_, size_, [&](int token, float raw) { visit(token, Clean(raw)); });
    }
    for (int i = threadIdx.x; i < listed_; i += blockDim.x) {
      visit(shared_.list[i].token, shared_.list[i].logit);
    }
  }

  // Says that only tokens that pass `keep` matter from now on. Others may still be visited.
  template <class Keep>
  __device__ void Narrow(Keep keep) {
    if (listed_ <= kMaxListed) return;
    __syncthreads();
    if (threadIdx.x == 0) shared_.listed = 0;
    __syncthreads();
    bool full = false;
    ForEach([&](int token, float logit) {
      if (full || !keep(token, logit)) return;
      const int place = atomicAdd(&shared_.listed, 1);
      full = place >= kMaxListed;
      if (!full) shared_.list[place] = {token, logit};
    });
    __syncthreads();
    listed_ = shared_.listed;
  }

  template <class Weight>
  __device__ uint64_t Sum(Weight weight) const {
    uint64_t sum = 0;
    ForEach([&](int token, float logit) { sum += weight(token, logit); });
    return BlockReduce(sum, Plus(), uint64_t{0}, shared_.reduce);
  }

  // The best of this thread's tokens alone.
  template <class Judge>
  __device__ Standing OwnBest(Judge judge) const {
    Standing best = kNobody;
    ForEach([&](int token, float logit) { best = Higher()(best, judge(token, logit)); });
    return best;
  }

  // A standing that at least `count` tokens reach, or kNobody; for one token, the best. It is the
  // worst among the bests of `count` or more groups of threads.
  __device__ Standing Floor(Standing own_best, int count) const {
    if (count == 1) return BlockReduce(own_best, Higher(), kNobody, shared_.reduce);
    int width = kWarpThreads;
    while (width > 0 && static_cast<int>(blockDim.x) / width < count) width /= 2;
    if (width == 0) return kNobody;
    return BlockReduce(WarpReduce(own_best, Higher(), width), Lower(), ~kNobody, shared_.reduce);
  }

  // Calls take(i, standing) for the `count` best, in order, and leaves the pool narrowed to them.
  template <class Judge, class Take>
  __device__ void TakeBest(Standing own_best, int count, Judge judge, Take take) {
    if (count > 1) {
      const Standing floor = Higher()(Floor(own_best, count), kNobody + 1);
      Narrow([&](int token, float logit) { return judge(token, logit) >= floor; });
    }
    for (int i = 0; i < count; ++i) {
      const Standing best = Floor(own_best, 1);
      take(i, best);
      if (i + 1 == count) break;
      own_best = OwnBest([&](int token, float logit) {
        const Standing standing = judge(token, logit);
        return standing < best ? standing : kNobody;
      });
    }
  }

  // The highest logit at which the weights of it and of all above it reach `target`, which is
  // positive and at most their total. Radix selection: a histogram for each digit of the key.
  template <class Weight>
  __device__ float Threshold(uint64_t target, Weight weight) const {
    uint32_t prefix = 0;  // Of the complement of the key, so that better logits fall in lower bins.
    for (int shift = 2 * kDigitBits; shift >= 0; shift -= kDigitBits) {
      for (int i = threadIdx.x; i < kBins; i += blockDim.x) shared_.low[i] = shared_.high[i] = 0;
      __syncthreads();
      ForEach([&](int token, float logit) {
        const uint32_t digits = ~KeyOf(logit) >> shift;
        if (digits >> kDigitBits == prefix) AddToBin(digits % kBins, weight(token, logit));
      });
      __syncthreads();
      if (threadIdx.x < kWarpThreads) FindBin(target);
      __syncthreads();
      prefix = prefix << kDigitBits | shared_.bin;
      target = shared_.target_left;
    }
    return ValueOf(~prefix);
  }

 private:
  __device__ void AddToBin(int bin, uint64_t weight) const {
    if (weight == 0) return;
    const auto low = static_cast<uint32_t>(weight);
    const bool carry = atomicAdd(&shared_.low[bin], low) > ~low;
    const uint32_t high = static_cast<uint32_t>(weight >> 32) + carry;
    if (high != 0) atomicAdd(&shared_.high[bin], high);
  }

  // One warp finds the bin in which the running sum reaches `target`, 32 ways at a time.
  __device__ void FindBin(uint64_t target) const {
    const int lane = threadIdx.x;
    int first = 0;
    for (int range = kBins; range > 1;) {
      const int span = max(range / kWarpThreads, 1);
      uint64_t own = 0;
      for (int i = 0; i < span && lane * span < range; ++i) {
        const int bin = first + lane * span + ((i + lane) & (span - 1));  // Spread over the banks.
        own += uint64_t{shared_.high[bin]} << 32 | shared_.low[bin];
      }
      const uint64_t running = WarpScan(own);
      const int found = __ffs(__ballot_sync(kWholeWarp, running >= target)) - 1;
      target -= __shfl_sync(kWholeWarp, running - own, found);
      first += found * span;
      range = span;
    }
    if (lane == 0) {
      shared_.bin = first;
      shared_.target_left = target;
    }
  }

  const float* logits_;
  const int size_;
  Shared& shared_;
  int listed_ = kMaxListed + 1;
};

}  // namespace longleaf

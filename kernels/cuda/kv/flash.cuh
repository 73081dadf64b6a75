// Flash attention on tensor cores, for one block of threads and one run of keys.
//
// Keys are folded in ascending tiles that are aligned to their position. A masked key or tile
// changes no bit, so a member's result is the same whichever members share its block.
#pragma once

#include <cmath>

#include "kernels/cuda/kv/partial.cuh"
#include "kernels/cuda/kv/tiles.cuh"

namespace longleaf::cuda_kv {

// Each warp holds kStacks stacks of 16 members. Two halve the reads of shared memory for each
// product, which is what bounds prefill; one keeps decoding's work small.
template <class Tiles, int kStacks>
class Flash {
 public:
  static constexpr int kHead = Tiles::kHead;
  static constexpr int kMembers = kFlashWarps * kStacks * kMmaRows;
  static constexpr int kChunks = kHead / kChunk;

  struct Shared {
    SkewedTile<kHead, kMembers> queries;
    Tiles tiles;
    Range visible[kMembers];  // The caller's to fill before Fold.
  };

  // `members` may lie in shared memory, to spare a register.
  __device__ __forceinline__ Flash(Shared& shared, const int& members, float score_scale)
      : shared_(shared), members_(members), score_scale_(score_scale) {
    Clear();
  }

  __device__ __forceinline__ void Clear() {
#pragma unroll
    for (int stack = 0; stack < kStacks; ++stack) {
      weights_[stack][0] = weights_[stack][1] = Weight();
#pragma unroll
      for (auto& output : outputs_[stack]) output[0] = output[1] = output[2] = output[3] = 0;
    }
  }

  // Starts a copy that the next Fold completes. `query(member)` points at a member's query.
  template <class Query>
  __device__ __forceinline__ void LoadQueries(Query query) {
    const int members = members_;
    const int chunk = Thread() % kChunks;
#pragma unroll 1
    for (int member = Thread() / kChunks; member < RoundUp(members, kStacks * kMmaRows);
         member += kFlashThreads / kChunks) {
      CopyAsync16(shared_.queries.At(member / 8, member % 8, chunk),
                  query(min(member, members - 1)) + chunk * kChunk, member < members);
    }
  }

  // Makes a cleared state the partial over `keys.any`, which is not empty. Ends with a barrier.
  template <class Keys>
  __device__ __forceinline__ void Fold(const Keys& keys) {
    int first = keys.any.begin / kTileKeys * kTileKeys;
    shared_.tiles.Start(keys, first);
    for (; first < keys.any.end; first += kTileKeys) {
      shared_.tiles.Advance(keys, first);
      if (!HasMembers()) continue;
      Scores scores = {};
      MultiplyKeys(shared_.tiles.keys(first), scores);
      if (first < keys.all.begin || first + kTileKeys > keys.all.end) Mask(first, scores);
      Exponentiate(scores);
      MultiplyValues(scores, shared_.tiles.values(first));
    }
    if (HasMembers()) {
      ForEachHalf([&](int stack, int half) {
        weights_[stack][half].sum = SumOverLanes(weights_[stack][half].sum, 4);
      });
    }
    __syncthreads();
  }

  // A second set of accumulators would not fit in registers, so the total of the earlier splits
  // waits in `spot`, this block's kParkedFloats of global memory.
  static constexpr int kParkedFloats = kFlashThreads * kStacks * (kChunks + 1) * 4;

  __device__ __forceinline__ void Park(float* spot) const {
    if (!HasMembers()) return;
    float4* at = reinterpret_cast<float4*>(spot) + Thread();
#pragma unroll
    for (int stack = 0; stack < kStacks; ++stack) {
      const Weight(&weights)[2] = weights_[stack];
      *at = {weights[0].top, weights[0].sum, weights[1].top, weights[1].sum};
      at += kFlashThreads;
#pragma unroll
      for (const auto& output : outputs_[stack]) {
        *at = {output[0], output[1], output[2], output[3]};
        at += kFlashThreads;
      }
    }
  }

  __device__ __forceinline__ void JoinParked(const float* spot) {
    if (!HasMembers()) return;
    const float4* at = reinterpret_cast<const float4*>(spot) + Thread();
#pragma unroll
    for (int stack = 0; stack < kStacks; ++stack) {
      const float4 weights = *at;
      at += kFlashThreads;
      const Join upper({weights.x, weights.y}, weights_[stack][0]);
      const Join lower({weights.z, weights.w}, weights_[stack][1]);
      weights_[stack][0] = upper.weight();
      weights_[stack][1] = lower.weight();
#pragma unroll
      for (auto& output : outputs_[stack]) {
        const float4 parked = *at;
        at += kFlashThreads;
        output[0] = upper(parked.x, output[0]);
        output[1] = upper(parked.y, output[1]);
        output[2] = lower(parked.z, output[2]);
        output[3] = lower(parked.w, output[3]);
      }
    }
  }

  // `index(member)` is the member's place among the partials.
  template <class Index>
  __device__ __forceinline__ void StorePartials(const Partials& partials, Index index) const {
    ForEachHalf([&](int stack, int half) {
      if (Member(stack, half) >= members_) return;
      const int64_t at = index(Member(stack, half));
      if (Column() == 0) partials.weights[at] = weights_[stack][half];
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const float* pair = outputs_[stack][chunk] + 2 * half;
        *reinterpret_cast<float2*>(partials.outputs + at * kHead + chunk * kChunk + Column()) = {
            pair[0], pair[1]};
      }
    });
  }

  // `output(member)` points at the member's channels. `log_sums` may be null.
  template <class Output>
  __device__ __forceinline__ void StoreResults(float* log_sums, Output output) const {
    ForEachHalf([&](int stack, int half) {
      const int member = Member(stack, half);
      if (member >= members_) return;
      const Weight weight = weights_[stack][half];
      if (log_sums != nullptr && Column() == 0) log_sums[member] = weight.LogSum();
      Bf16* first = output(member) + Column();
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const float* pair = outputs_[stack][chunk] + 2 * half;
        *reinterpret_cast<uint32_t*>(first + chunk * kChunk) = weight.Normalised(pair[0], pair[1]);
      }
    });
  }

 private:
  using Tile = typename Tiles::Tile;
  using Scores = float[kStacks][kTileKeys / 8][4];

  // Of each 16 x 8 product, a thread holds two columns from Column(), for a member in each half.
  __device__ __forceinline__ static int Column() { return 2 * (Lane() % 4); }
  __device__ __forceinline__ static int FirstMember(int stack) {
    return (Warp() * kStacks + stack) * kMmaRows;
  }
  __device__ __forceinline__ static int Member(int stack, int half) {
    return FirstMember(stack) + 8 * half + Lane() / 4;
  }
  template <class Visit>
  __device__ __forceinline__ static void ForEachHalf(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kStacks; ++i) visit(i / 2, i % 2);
  }
  __device__ __forceinline__ bool HasMembers() const { return FirstMember(0) < members_; }

  __device__ __forceinline__ void MultiplyKeys(Tile& keys, Scores& scores) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      uint32_t queries[kStacks][4];
#pragma unroll
      for (int stack = 0; stack < kStacks; ++stack) {
        LoadMatrices(queries[stack],
                     shared_.queries.At(2 * (Warp() * kStacks + stack) + Lane() / 8 % 2, Lane() % 8,
                                        chunk + Lane() / 16));
      }
#pragma unroll
      for (int eight = 0; eight < kTileKeys / 8; eight += 2) {
        uint32_t b[4];
        LoadMatrices(b, keys.At(eight + Lane() / 16, Lane() % 8, chunk + Lane() / 8 % 2));
#pragma unroll
        for (int stack = 0; stack < kStacks; ++stack) {
          MmaBf16(scores[stack][eight], queries[stack], b[0], b[1]);
          MmaBf16(scores[stack][eight + 1], queries[stack], b[2], b[3]);
        }
      }
    }
  }

  __device__ __forceinline__ void Mask(int first, Scores& scores) const {
    ForEachHalf([&](int stack, int half) {
      const Range visible = shared_.visible[Member(stack, half)];
      const Range own = {visible.begin - first - Column(), visible.end - first - Column()};
#pragma unroll
      for (int i = 0; i < kTileKeys / 4; ++i) {
        if (!Contains(own, i / 2 * 8 + i % 2)) scores[stack][i / 2][2 * half + i % 2] = -INFINITY;
      }
    });
  }

  // Turns scores into weights, and brings what is already summed to the new top.
  __device__ __forceinline__ void Exponentiate(Scores& scores) {
    ForEachHalf([&](int stack, int half) {
      float best = -INFINITY;
#pragma unroll
      for (const auto& score : scores[stack]) {
        best = fmaxf(best, fmaxf(score[2 * half], score[2 * half + 1]));
      }
      Weight& weight = weights_[stack][half];
      const float top = fmaxf(weight.top, __fmul_rn(MaxOverLanes(best, 4), score_scale_));
      const float shrink = Exp2(__fsub_rn(weight.top, top));
      weight = {top, __fmul_rn(weight.sum, shrink)};
#pragma unroll
      for (int i = 0; i < kTileKeys / 4; ++i) {
        float& score = scores[stack][i / 2][2 * half + i % 2];
        score = Exp2(__fmaf_rn(score, score_scale_, -top));
        weight.sum = __fadd_rn(weight.sum, score);
      }
#pragma unroll
      for (auto& output : outputs_[stack]) {
        output[2 * half] = __fmul_rn(output[2 * half], shrink);
        output[2 * half + 1] = __fmul_rn(output[2 * half + 1], shrink);
      }
    });
  }

  __device__ __forceinline__ void MultiplyValues(const Scores& scores, Tile& values) {
#pragma unroll
    for (int eight = 0; eight < kTileKeys / 8; eight += 2) {
      uint32_t weights[kStacks][4];
#pragma unroll
      for (int i = 0; i < 4 * kStacks; ++i) {
        const float* pair = scores[i / 4][eight + i % 4 / 2] + 2 * (i % 2);
        weights[i / 4][i % 4] = Pack(pair[0], pair[1]);
      }
#pragma unroll
      for (int chunk = 0; chunk < kChunks; chunk += 2) {
        uint32_t b[4];
        LoadMatricesTransposed(b,
                               values.At(eight + Lane() / 8 % 2, Lane() % 8, chunk + Lane() / 16));
#pragma unroll
        for (int stack = 0; stack < kStacks; ++stack) {
          MmaBf16(outputs_[stack][chunk], weights[stack], b[0], b[1]);
          MmaBf16(outputs_[stack][chunk + 1], weights[stack], b[2], b[3]);
        }
      }
    }
  }

  Shared& shared_;
  const int& members_;
  const float score_scale_;
  float outputs_[kStacks][kChunks][4];
  Weight weights_[kStacks][2];
};

}  // namespace longleaf::cuda_kv

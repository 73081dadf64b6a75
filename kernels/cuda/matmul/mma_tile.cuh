// How a block sums one tile of a matmul: the copies to shared memory, and the tensor cores' loop.
#pragma once

#include <type_traits>

#include "kernels/cuda/block.cuh"

namespace longleaf {

// One step of an operand in shared memory: kLines lines of kDepth numbers, in chunks of 16 bytes.
template <class Number, int kLines_, int kDepth>
struct Panel {
  static constexpr int kLines = kLines_;
  static constexpr int kChunkNumbers = sizeof(uint4) / sizeof(Number);
  static constexpr int kChunks = kDepth / kChunkNumbers;

  uint4 chunks[kLines * kChunks];

  // Permutes a line's chunks, so that the same chunk of eight lines covers all banks. Lines that
  // are a multiple of eight apart are permuted alike.
  __device__ static int Place(unsigned line, unsigned chunk) {
    constexpr int kSpread = kChunks < 8 ? kChunks : 8;
    return line * kChunks + (chunk ^ (line / (8 / kSpread) % kSpread));
  }
};

// A block computes kLines lines of the weights by kRows rows of x, and takes kDepth inputs a step.
// The weights are the tensor cores' first operand, so that few rows waste little of a fragment.
template <class Weight, int kLines_, int kRows_, int kLineWarps, int kRowWarps_, int kDepth_,
          int kStages_>
struct MmaTile {
  static constexpr bool kInt8 = std::is_same_v<Weight, int8_t>;
  static constexpr int kLines = kLines_;
  static constexpr int kRows = kRows_;
  static constexpr int kRowWarps = kRowWarps_;
  static constexpr int kDepth = kDepth_;
  static constexpr int kStages = kStages_;
  static constexpr int kThreads = kLineWarps * kRowWarps * kWarpThreads;
  // A warp's fragments, of 16 lines by 8 rows.
  static constexpr int kLineFragments = kLines / kLineWarps / 16;
  static constexpr int kRowFragments = kRows / kRowWarps / 8;
  static constexpr int kFragments = kLineFragments * kRowFragments;
  static constexpr bool kTotalsInRegisters = kFragments <= 16;

  using Weights = Panel<Weight, kLines, kDepth>;
  using X = Panel<__nv_bfloat16, kRows, kDepth>;
  struct Stage {
    Weights weights;
    X x;
  };
  struct Shared {
    Stage stages[kStages];
    float4 totals[kTotalsInRegisters ? 1 : kFragments * kThreads];
  };

  __device__ static int WarpLine() { return threadIdx.x / 32 / kRowWarps * kLineFragments * 16; }
  __device__ static int WarpRow() { return threadIdx.x / 32 % kRowWarps * kRowFragments * 8; }
};

// One thread's share in filling a panel, step after step.
template <class P, int kThreads>
class Feed {
 public:
  // The panel's first `lines` lines exist, and each starts `offset_of(line)` chunks after `base`.
  template <class OffsetOf>
  __device__ Feed(const uint4* base, int first_input, int lines, OffsetOf offset_of)
      : next_(base + first_input / P::kChunkNumbers + Chunk()) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int line = Line() + i * kLinesAtOnce;
      offsets_[i] = line < lines ? offset_of(line) : -1;
    }
  }

  // What lies past the last line or input reads as zero.
  __device__ void Copy(P& panel, int inputs_left) {
    const bool inside = Chunk() * P::kChunkNumbers < inputs_left;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      CopyAsync16(panel.chunks + P::Place(Line(), Chunk()) + i * kThreads, next_ + offsets_[i],
                  inside && offsets_[i] >= 0);
    }
    next_ += P::kChunks;
  }

 private:
  static constexpr int kLinesAtOnce = kThreads / P::kChunks;
  static constexpr int kCopies = P::kLines / kLinesAtOnce;
  static_assert(kLinesAtOnce % 8 == 0 && P::kLines % kLinesAtOnce == 0);
  __device__ static int Line() { return threadIdx.x / P::kChunks; }
  __device__ static int Chunk() { return threadIdx.x % P::kChunks; }

  const uint4* next_;
  int offsets_[kCopies];
};

template <class T>
struct Feeds {
  Feed<typename T::Weights, T::kThreads> weights;
  Feed<typename T::X, T::kThreads> x;
};

// The codes in bytes 0 and 2, as a pair of bf16. Seven bits fit the fraction of 128, and the sign's
// bit turns the 128 that is taken away into 256, so the difference is exact.
__device__ inline uint32_t WidenCodes(uint32_t codes) {
  const auto from_128 = [&](uint32_t mask) {
    const uint32_t bits = MaskAndSet(codes, mask, 0x43004300);
    return *reinterpret_cast<const __nv_bfloat162*>(&bits);
  };
  const __nv_bfloat162 pair = __hsub2(from_128(0x007F007F), from_128(0x00800080));
  return *reinterpret_cast<const uint32_t*>(&pair);
}

// A warp's operands for one slice of 16 inputs.
template <class T>
struct Operands {
  uint32_t weights[T::kLineFragments][T::kInt8 ? 2 : 4];
  uint32_t x[T::kRowFragments / 2][4];

  __device__ void Load(const typename T::Stage& stage, int slice) {
    using Weights = T::Weights;
    using X = T::X;
    const int lane = threadIdx.x % kWarpThreads;
    const uint4* line =
        stage.weights.chunks +
        Weights::Place(T::WarpLine() + lane % 16, T::kInt8 ? slice : 2 * slice + lane / 16);
    const uint4* row = stage.x.chunks +
                       X::Place(T::WarpRow() + lane / 16 * 8 + lane % 8, 2 * slice + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < T::kLineFragments; ++i) {
      LoadMatrices(weights[i], line + i * 16 * Weights::kChunks);
    }
#pragma unroll
    for (int i = 0; i < T::kRowFragments / 2; ++i) LoadMatrices(x[i], row + i * 16 * X::kChunks);
  }

  __device__ void MultiplyInto(float (&sums)[T::kFragments][4]) const {
#pragma unroll
    for (int line = 0; line < T::kLineFragments; ++line) {
      uint32_t fragment[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (T::kInt8) {
          fragment[i] = WidenCodes(weights[line][i % 2] >> i / 2 * 8);  // See PlaceOfCode.
        } else {
          fragment[i] = weights[line][i];
        }
      }
#pragma unroll
      for (int row = 0; row < T::kRowFragments; ++row) {
        const uint32_t* pair = x[row / 2] + row % 2 * 2;
        MmaBf16(sums[line * T::kRowFragments + row], fragment, pair[0], pair[1]);
      }
    }
  }
};

// A thread's sums over the finished parts.
template <class T>
class Totals {
 public:
  __device__ Totals() {
#pragma unroll
    for (int i = 0; i < T::kFragments; ++i) (*this)[i] = {};
  }

  __device__ float4& operator[](int fragment) {
    if constexpr (T::kTotalsInRegisters) {
      return registers_[fragment];
    } else {
      return Smem<typename T::Shared>().totals[fragment * T::kThreads + threadIdx.x];
    }
  }

  __device__ void Add(int fragment, float4 part) {
    float4& total = (*this)[fragment];
    total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
  }

 private:
  float4 registers_[T::kTotalsInRegisters ? T::kFragments : 1];
};

// Adds whole parts to the totals. Copies run kStages - 1 steps ahead of the tensor cores, and the
// loads of operands one slice ahead, also across the barrier.
template <class T>
__device__ void SumParts(Feeds<T> feeds, int inputs, int part_inputs, Totals<T>& totals) {
  constexpr int kSlices = T::kDepth / 16;
  typename T::Stage* stages = Smem<typename T::Shared>().stages;
  const auto fetch = [&](unsigned step) {
    if (const int left = inputs - static_cast<int>(step) * T::kDepth; left > 0) {
      feeds.weights.Copy(stages[step % T::kStages].weights, left);
      feeds.x.Copy(stages[step % T::kStages].x, left);
    }
    CommitCopies();
  };
  for (int step = 0; step < T::kStages - 1; ++step) fetch(step);
  WaitCopies<T::kStages - 2>();
  __syncthreads();
  Operands<T> operands[2];
  operands[0].Load(stages[0], 0);

  const unsigned steps = CeilDiv(inputs, T::kDepth);
  const unsigned part_steps = part_inputs / T::kDepth;
  for (unsigned step = 0; step < steps;) {
    float sums[T::kFragments][4] = {};
    for (const unsigned end = min(steps, step + part_steps); step < end; ++step) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const bool last = slice == kSlices - 1;
        if (last) {
          WaitCopies<T::kStages - 2>();
          __syncthreads();
        }
        operands[(slice + 1) % 2].Load(stages[(step + last) % T::kStages], (slice + 1) % kSlices);
        if (slice == 0) fetch(step + T::kStages - 1);
        operands[slice % 2].MultiplyInto(sums);
      }
    }
#pragma unroll
    for (int i = 0; i < T::kFragments; ++i) {
      totals.Add(i, {sums[i][0], sums[i][1], sums[i][2], sums[i][3]});
    }
  }
}

}  // namespace longleaf

#include <algorithm>

#include "base/status.h"
#include "kernels/cuda/block.cuh"
#include "kernels/cuda/exact_product.h"
#include "kernels/cuda/weights.h"

namespace longleaf {
namespace {

using Bf16 = __nv_bfloat16;

constexpr int kMaxParts = 4;
constexpr int kPartUnit = 64;  // A multiple of every tile's depth.
constexpr int kChunk = 8;      // Numbers in 16 bytes.

struct Product {
  const Bf16* weights;
  const float* bias;
  Tensor x;
  Tensor out;
  int lines;  // Rows of the weights; a gated output has two.
  int inputs;
  int part_inputs;
  bool gated;
  Gating gating;
  float4* partial_sums;
  unsigned* arrivals;  // For each tile; zero between kernels.
};

// A block computes kLines lines of the weights by kRows rows of x, and takes kDepth inputs a step.
// The weights are the tensor cores' first operand, so that few rows waste little of a fragment.
template <int kLines_, int kRows_, int kLineWarps, int kRowWarps_, int kDepth_, int kStages_>
struct Tile {
  static constexpr int kLines = kLines_;
  static constexpr int kRows = kRows_;
  static constexpr int kRowWarps = kRowWarps_;
  static constexpr int kDepth = kDepth_;
  static constexpr int kStages = kStages_;
  static constexpr int kThreads = kLineWarps * kRowWarps * kWarpThreads;
  static constexpr int kChunks = kDepth / kChunk;
  // A warp's fragments, of 16 lines by 8 rows.
  static constexpr int kLineFragments = kLines / kLineWarps / 16;
  static constexpr int kRowFragments = kRows / kRowWarps / 8;
  static constexpr int kFragments = kLineFragments * kRowFragments;
  static constexpr bool kTotalsInRegisters = kFragments <= 16;

  struct Stage {
    uint4 weights[kLines * kChunks];
    uint4 x[kRows * kChunks];
  };
  struct Shared {
    Stage stages[kStages];
    float4 totals[kTotalsInRegisters ? 1 : kFragments * kThreads];
  };

  // Permutes a line's chunks, so that the same chunk of eight lines covers all banks.
  __device__ static int Place(int line, int chunk) {
    return line * kChunks + (chunk ^ (line / (8 / kChunks) % kChunks));
  }
  __device__ static int WarpLine() { return threadIdx.x / 32 / kRowWarps * kLineFragments * 16; }
  __device__ static int WarpRow() { return threadIdx.x / 32 % kRowWarps * kRowFragments * 8; }
};

// Up to 64 rows the weights' bandwidth is the limit, so the pipelines are deep and several blocks
// share a multiprocessor. All but the last fit the 99 KiB that the smallest cards give a block.
using Tile16 = Tile<64, 16, 4, 1, 64, 5>;
using Tile32 = Tile<64, 32, 4, 1, 64, 4>;
using Tile64 = Tile<128, 64, 4, 2, 64, 4>;
using Tile128 = Tile<128, 128, 2, 4, 64, 3>;
using WideTile = Tile<256, 128, 4, 2, 32, 4>;

// One thread's share in copying kLines lines of an operand, step after step.
template <class T, int kLines>
class Feed {
 public:
  __device__ Feed(const Bf16* matrix, int64_t stride, int first_line, int lines, int first_input)
      : next_(matrix + (first_line + Line()) * stride + first_input + Chunk() * kChunk),
        stride_(stride),
        lines_(lines - first_line) {}

  // What lies past the matrix's last line or input reads as zero.
  __device__ void Copy(uint4* stage, int inputs_left) {
    static_assert(kLines % kLinesAtOnce == 0);
    const bool inside = Chunk() * kChunk < inputs_left;
#pragma unroll
    for (int i = 0; i < kLines; i += kLinesAtOnce) {
      CopyAsync16(stage + T::Place(Line(), Chunk()) + i * T::kChunks, next_ + i * stride_,
                  inside && Line() + i < lines_);
    }
    next_ += T::kDepth;
  }

 private:
  static constexpr int kLinesAtOnce = T::kThreads / T::kChunks;
  __device__ static int Line() { return threadIdx.x / T::kChunks; }
  __device__ static int Chunk() { return threadIdx.x % T::kChunks; }

  const Bf16* next_;
  const int64_t stride_;
  const int lines_;
};

// A warp's operands for one slice of 16 inputs.
template <class T>
struct Operands {
  uint32_t weights[T::kLineFragments][4];
  uint32_t x[T::kRowFragments / 2][4];

  __device__ void Load(const typename T::Stage& stage, int slice) {
    const int lane = threadIdx.x % kWarpThreads;
    const uint4* line = stage.weights + T::Place(T::WarpLine() + lane % 16, 2 * slice + lane / 16);
    const uint4* row =
        stage.x + T::Place(T::WarpRow() + lane / 16 * 8 + lane % 8, 2 * slice + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < T::kLineFragments; ++i)
      LoadMatrices(weights[i], line + i * 16 * T::kChunks);
#pragma unroll
    for (int i = 0; i < T::kRowFragments / 2; ++i) LoadMatrices(x[i], row + i * 16 * T::kChunks);
  }

  __device__ void MultiplyInto(float (&sums)[T::kFragments][4]) const {
#pragma unroll
    for (int i = 0; i < T::kFragments; ++i) {
      const int rows = i % T::kRowFragments;
      const uint32_t* pair = x[rows / 2] + rows % 2 * 2;
      MmaBf16(sums[i], weights[i / T::kRowFragments], pair[0], pair[1]);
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
__device__ void SumParts(const Product& p, Range inputs, Totals<T>& totals) {
  constexpr int kSlices = T::kDepth / 16;
  typename T::Stage* stages = Smem<typename T::Shared>().stages;
  Feed<T, T::kLines> weights(p.weights, p.inputs, blockIdx.y * T::kLines, p.lines, inputs.begin);
  Feed<T, T::kRows> x(p.x.Row<Bf16>(0), p.x.stride, blockIdx.x * T::kRows, p.x.rows, inputs.begin);
  const auto fetch = [&](int step) {
    if (const int left = inputs.size() - step * T::kDepth; left > 0) {
      weights.Copy(stages[step % T::kStages].weights, left);
      x.Copy(stages[step % T::kStages].x, left);
    }
    CommitCopies();
  };
  for (int step = 0; step < T::kStages - 1; ++step) fetch(step);
  WaitCopies<T::kStages - 2>();
  __syncthreads();
  Operands<T> operands[2];
  operands[0].Load(stages[0], 0);

  const int steps = CeilDiv(inputs.size(), T::kDepth);
  for (int step = 0; step < steps;) {
    float sums[T::kFragments][4] = {};
    for (const int end = min(steps, step + p.part_inputs / T::kDepth); step < end; ++step) {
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

// When each part has its own block, the last to finish adds them all, in order, and returns true.
template <class T>
__device__ bool JoinParts(const Product& p, Totals<T>& totals) {
  const unsigned tile = blockIdx.y * gridDim.x + blockIdx.x;
  const auto slot = [&](unsigned part, int fragment) {
    return p.partial_sums + ((tile * gridDim.z + part) * T::kFragments + fragment) * T::kThreads +
           threadIdx.x;
  };
#pragma unroll
  for (int i = 0; i < T::kFragments; ++i) {
    __stcg(slot(blockIdx.z, i), totals[i]);
    totals[i] = {};
  }
  __threadfence();
  __syncthreads();
  const unsigned last = gridDim.z - 1;
  if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(p.arrivals + tile, last) == last)) {
    return false;
  }
  __threadfence();
  for (unsigned part = 0; part <= last; ++part) {
#pragma unroll
    for (int i = 0; i < T::kFragments; ++i) totals.Add(i, __ldcg(slot(part, i)));
  }
  return true;
}

// Stores one row's results for two lines, 8 apart.
__device__ __forceinline__ void StorePair(const Product& p, int row, int line, float first,
                                          float second) {
  static_assert(kGateRun == 8);
  if (row >= p.x.rows) return;
  if (p.gated) {
    const int column = line / 16 * 8 + line % 8;
    if (column < p.out.columns)
      p.out.Row<Bf16>(row)[column] = __float2bfloat16(Gate(first, second, p.gating));
    return;
  }
  const auto store = [&](int column, float sum) {
    if (column >= p.lines) return;
    p.out.Row<float>(row)[column] = p.bias != nullptr ? sum + __ldg(p.bias + column) : sum;
  };
  store(line, first);
  store(line + 8, second);
}

template <class T>
__global__ void __launch_bounds__(T::kThreads) ProductKernel(Product p) {
  Totals<T> totals;
  const int begin = blockIdx.z * p.part_inputs;
  const bool split = gridDim.z > 1;
  SumParts<T>(p, {begin, split ? min(p.inputs, begin + p.part_inputs) : p.inputs}, totals);
  if (split && !JoinParts<T>(p, totals)) return;

  const int lane = threadIdx.x % kWarpThreads;
  const int first_line = blockIdx.y * T::kLines + T::WarpLine() + lane / 4;
  const int first_row = blockIdx.x * T::kRows + T::WarpRow() + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < T::kFragments; ++i) {
    const int line = first_line + i / T::kRowFragments * 16;
    const int row = first_row + i % T::kRowFragments * 8;
    const float4 total = totals[i];
    StorePair(p, row, line, total.x, total.z);
    StorePair(p, row + 1, line, total.y, total.w);
  }
}

// With no more tiles than this, too many multiprocessors would idle, so the parts are spread out.
int MaxSplitTiles(const CudaDevice& device) { return device.multiprocessors() * 3 / 4; }

template <class T>
bool Fits(const CudaDevice& device) {
  return static_cast<int>(sizeof(typename T::Shared)) <= device.smem_limit();
}

template <class T>
int CountTiles(const Product& p) {
  return CeilDiv(p.x.rows, T::kRows) * CeilDiv(p.lines, T::kLines);
}

template <class T>
absl::Status Prepare(CudaDevice& device) {
  return device.AllowSmem(ProductKernel<T>, sizeof(typename T::Shared));
}

// Neighbouring blocks share their weights, which so come from memory once.
template <class T>
void LaunchTiles(CudaDevice& device, const Product& p) {
  const bool split = CountTiles<T>(p) <= MaxSplitTiles(device) && p.inputs > 0;
  const dim3 grid(CeilDiv(p.x.rows, T::kRows), CeilDiv(p.lines, T::kLines),
                  split ? CeilDiv(p.inputs, p.part_inputs) : 1);
  const LaunchShape shape{grid, dim3(T::kThreads), sizeof(typename T::Shared), device.stream()};
  device.Check(Launch(ProductKernel<T>, shape, p), "multiplying matrices");
}

}  // namespace

absl::StatusOr<ExactProduct> ExactProduct::Create(CudaDevice& device) {
  RETURN_IF_ERROR(Prepare<Tile16>(device));
  RETURN_IF_ERROR(Prepare<Tile32>(device));
  RETURN_IF_ERROR(Prepare<Tile64>(device));
  RETURN_IF_ERROR(Prepare<Tile128>(device));
  if (Fits<WideTile>(device)) RETURN_IF_ERROR(Prepare<WideTile>(device));

  ExactProduct product(device);
  const int64_t tiles = MaxSplitTiles(device);
  const int64_t tile_bytes = Tile128::kLines * Tile128::kRows * sizeof(float);
  ASSIGN_OR_RETURN(product.partial_sums_,
                   device.Allocate(tiles * kMaxParts * tile_bytes, "partial sums"));
  const int64_t arrival_bytes = tiles * int64_t{sizeof(unsigned)};
  ASSIGN_OR_RETURN(product.arrivals_, device.Allocate(arrival_bytes, "partial sums"));
  RETURN_IF_ERROR(
      CudaStatus(cudaMemsetAsync(product.arrivals_.get(), 0, arrival_bytes, device.stream()),
                 "clearing counters"));
  return product;
}

void ExactProduct::Queue(Tensor x, const Matrix& weights, Tensor out) {
  const Product p{
      .weights = reinterpret_cast<const Bf16*>(weights.weights.get()),
      .bias = reinterpret_cast<const float*>(weights.bias.get()),
      .x = x,
      .out = out,
      .lines = CountLines(weights),
      .inputs = weights.inputs,
      .part_inputs = RoundUp(CeilDiv(weights.inputs, kMaxParts), kPartUnit),
      .gated = weights.gating.has_value(),
      .gating = weights.gating.value_or(Gating()),
      .partial_sums = reinterpret_cast<float4*>(partial_sums_.get()),
      .arrivals = reinterpret_cast<unsigned*>(arrivals_.get()),
  };
  if (x.rows <= Tile16::kRows) return LaunchTiles<Tile16>(*device_, p);
  if (x.rows <= Tile32::kRows) return LaunchTiles<Tile32>(*device_, p);
  if (x.rows <= Tile64::kRows) return LaunchTiles<Tile64>(*device_, p);
  // Wide tiles are never split, so their sums need no room among the partial ones.
  if (Fits<WideTile>(*device_) && CountTiles<WideTile>(p) > MaxSplitTiles(*device_)) {
    return LaunchTiles<WideTile>(*device_, p);
  }
  LaunchTiles<Tile128>(*device_, p);
}

}  // namespace longleaf

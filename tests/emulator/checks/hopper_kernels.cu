#include "kernels/cuda/hopper.cuh"
#include "kernels/cuda/tensor_map.h"
#include "tests/emulator/checks/hopper_kernels.h"

namespace longleaf::emulator {
namespace {

using enum PipelineBug;

constexpr int kStages = 2;
constexpr int kTile = 64;  // Rows of a block, and values in a step.
constexpr int kSteps = Matmul::kDepth / kTile;
constexpr int kConsumerWarps = 4;
constexpr int kBoxColumns = 32;

struct Pipeline {
  CUtensorMap a, b, c;
  PipelineBug bug;
};

struct PipelineSmem {
  struct Stage {
    uint16_t a[kTile][kTile];
    uint16_t b[kTile][kTile];
  } stages[kStages];
  char results[kConsumerWarps][16 * kBoxColumns * sizeof(float)];
  Mbarrier full[kStages];
  Mbarrier empty[kStages];
};

__device__ void Produce(const Pipeline& p, PipelineSmem& smem) {
  const int rank = blockIdx.x;
  int bytes = sizeof(PipelineSmem::Stage);
  if (p.bug == kTooFewBytes) bytes = sizeof(PipelineSmem::Stage::a);
  if (p.bug == kTooManyBytes) bytes += 16;
  // The extra turns outlast the other block's arrivals.
  for (int step = 0; step < kSteps + (p.bug == kLeavesClusterEarly ? 0 : kStages); ++step) {
    WaitBarrier(smem.empty[step % kStages], (step / kStages + 1) % 2);
    if (step >= kSteps) continue;
    auto& [a, b] = smem.stages[step % kStages];
    Mbarrier& full = smem.full[step % kStages];
    ArriveExpecting(full, bytes);
    TmaLoad(a, p.a, step * kTile, rank * kTile, full, 0);
    TmaLoadMulticast(b[rank * kTile / 2], p.b, step * kTile, rank * kTile / 2, full, 0b11, 0);
  }
}

__device__ void Release(PipelineSmem& smem, int step) {
  if (LaneId() < 2) ArriveInBlock(smem.empty[step % kStages], LaneId());
}

__device__ void StoreSums(const Pipeline& p, char* buffer, int row, const float (&sums)[8][4]) {
  for (int column = 0; column < Matmul::kColumns; column += kBoxColumns) {
    if (p.bug != kNoWaitForStore) WaitTmaStores<0>();
    __syncwarp();
    for (int i = 0; i < 16; ++i) {
      const int offset =
          4 * ((LaneId() / 4 + i / 2 % 2 * 8) * kBoxColumns + i / 4 * 8 + LaneId() % 4 * 2 + i % 2);
      char* to =
          buffer + (p.bug == kWrongStoreSwizzle ? Swizzle<64>(offset) : Swizzle<128>(offset));
      *reinterpret_cast<float*>(to) = sums[column / 8 + i / 4][i % 4];
    }
    FenceProxyAsync();
    __syncwarp();
    if (ElectOne()) TmaStore(p.c, column, row, buffer);
    CommitTmaStores();
  }
  WaitTmaStores<0>();
}

__device__ void Consume(const Pipeline& p, PipelineSmem& smem, int warp) {
  float sums[8][4] = {};
  for (int step = 0; step < kSteps; ++step) {
    const auto& stage = smem.stages[step % kStages];
    // The wrong phase is that of a kernel which forgets to flip it after each lap.
    const int parity = p.bug == kWrongPhase ? 0 : step / kStages % 2;
    if (p.bug != kNoWaitForLoad || step != 1) WaitBarrier(smem.full[step % kStages], parity);
    const uint64_t a = MatrixDescriptor(
        p.bug == kDescriptorPastTheEnd ? smem.results[1] : static_cast<const void*>(stage.a));
    const uint64_t b =
        MatrixDescriptor(stage.b) - (p.bug == kWrongDescriptorStride ? 32ULL << 32 : 0);
    const int advance = p.bug == kWrongDescriptorStep ? 1 : 2;
    if (p.bug != kNoWgmmaFence || step == 0) WgmmaFence();
    for (int i = p.bug == kOneWarpSkipsWgmma && warp == 2 ? 1 : 0; i < kTile / 16; ++i) {
      Wgmma(sums, a + i * advance, b + i * advance, step + i > 0);
    }
    WgmmaCommit();
    p.bug == kStageReleasedEarly ? WgmmaWait<2>() : WgmmaWait<1>();
    if (step > 0) Release(smem, step - 1);
  }
  if (p.bug != kNoWaitForSums) WgmmaWait<0>();
  Release(smem, kSteps - 1);
  StoreSums(p, smem.results[warp], blockIdx.x * kTile + warp * 16, sums);
  WgmmaWait<0>();
}

__global__ void PipelineKernel(const __grid_constant__ Pipeline p) {
  auto& smem = Smem<PipelineSmem>();
  if (threadIdx.x < kStages) {
    InitBarrier(smem.full[threadIdx.x], 1);
    InitBarrier(smem.empty[threadIdx.x], 2 * kConsumerWarps);
    FenceBarrierInit();
  }
  p.bug == kNoClusterSync ? __syncthreads() : SyncCluster();
  const int warp = threadIdx.x / kLanes;
  if (warp < kConsumerWarps) {
    GrowRegisters<232>();
    Consume(p, smem, warp);
  } else {
    p.bug == kTooManyRegisters ? GrowRegisters<232>() : ShrinkRegisters<40>();
    if (warp == kConsumerWarps && ElectOne()) Produce(p, smem);
  }
}

// A warp for each 16 x 8 results.
__global__ void MmaKernel(Matmul m) {
  const int row = blockIdx.x * 16 + LaneId() / 4;
  const auto pair = [](const uint16_t* matrix, int line, int k) {
    return *reinterpret_cast<const uint32_t*>(matrix + line * Matmul::kDepth + k);
  };
  float sums[4] = {};
  for (int k = LaneId() % 4 * 2; k < Matmul::kDepth; k += 16) {
    const int column = blockIdx.y * 8 + LaneId() / 4;
    MmaBf16(sums,
            {pair(m.a, row, k), pair(m.a, row + 8, k), pair(m.a, row, k + 8),
             pair(m.a, row + 8, k + 8)},
            pair(m.b, column, k), pair(m.b, column, k + 8));
  }
  for (int i = 0; i < 4; ++i) {
    m.c[(row + i / 2 * 8) * Matmul::kColumns + blockIdx.y * 8 + LaneId() % 4 * 2 + i % 2] = sums[i];
  }
}

struct Staging {
  int words[256];
  Mbarrier full;
};

__device__ Staging& ExpectBytes(int bytes) {
  auto& smem = Smem<Staging>();
  InitBarrier(smem.full, 1);
  FenceProxyAsync();
  ArriveExpecting(smem.full, bytes);
  return smem;
}

__global__ void BoxKernel(const __grid_constant__ CUtensorMap map, int x, int y, int words,
                          int* out) {
  Staging& smem = ExpectBytes(words * 4);
  TmaLoad(smem.words, map, x, y, smem.full, 0);
  WaitBarrier(smem.full, 0);
  for (int i = 0; i < words; ++i) out[i] = std::exchange(smem.words[i], smem.words[i] + 100);
  FenceProxyAsync();
  TmaStore(map, x, y, smem.words);
  CommitTmaStores();
  WaitTmaStores<0>();
}

// A block has one thread, and four words.
__global__ void LinkKernel(Link link, const __grid_constant__ CUtensorMap map) {
  const int* in = link.in + 4 * blockIdx.x;
  Staging& smem = ExpectBytes(link.read == Link::kTma ? 16 : 0);
  const auto start_reading = [&] {
    if (link.read == Link::kPlain) std::copy_n(in, 4, smem.words);
    if (link.read == Link::kCopyAsync) CopyAsync16(smem.words, in);
    if (link.read == Link::kTma)
      TmaLoad(smem.words, map, 0, static_cast<int>(blockIdx.x), smem.full, 0);
    CommitCopies();
  };
  const auto write = [&] {
    WaitCopies<0>();
    WaitBarrier(smem.full, 0);
    for (int i = 0; i < 4; ++i) link.out[4 * blockIdx.x + i] = smem.words[i] + 1;
  };
  if (link.signals_early) LaunchDependents();
  if (link.reads_early) start_reading();
  if (link.writes_early) write();
  if (link.waits) WaitForPriorKernel();
  LaunchDependents();
  if (!link.reads_early) start_reading();
  if (!link.writes_early) write();
}

}  // namespace

cudaError_t MultiplyByWgmma(const Matmul& m, PipelineBug bug) {
  const auto operand = [&](const uint16_t* data, int rows, int box_rows) {
    return *EncodeTensorMap(data, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                            {{Matmul::kDepth, kTile}, {rows, box_rows, 2 * Matmul::kDepth}},
                            bug == kUnswizzledLoad ? 0 : 128);
  };
  const CUtensorMap c = *EncodeTensorMap(
      m.c, CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
      {{Matmul::kColumns, kBoxColumns}, {Matmul::kRows, 16, 4 * Matmul::kColumns}}, 128);
  return Launch(
      PipelineKernel, {.grid = 2, .block = 384, .smem = sizeof(PipelineSmem), .cluster = 2},
      {operand(m.a, Matmul::kRows, kTile), operand(m.b, Matmul::kColumns, kTile / 2), c, bug});
}

cudaError_t MultiplyByMma(const Matmul& matmul) {
  return Launch(MmaKernel, {{Matmul::kRows / 16, Matmul::kColumns / 8}, kLanes}, matmul);
}

cudaError_t LoadAndStoreBox(const CUtensorMap& map, int x, int y, int words, int* out) {
  return Launch(BoxKernel, {1, 1, sizeof(Staging)}, map, x, y, words, out);
}

cudaError_t QueueLink(const Link& link, cudaStream_t stream) {
  const CUtensorMap map =
      *EncodeTensorMap(link.in, CU_TENSOR_MAP_DATA_TYPE_INT32, {{4, 4}, {Link::kBlocks, 1, 16}}, 0);
  return Launch(LinkKernel, {Link::kBlocks, 1, sizeof(Staging), stream, link.dependent}, link, map);
}

}  // namespace longleaf::emulator

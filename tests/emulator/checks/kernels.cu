#include "kernels/cuda/ptx.cuh"
#include "tests/emulator/checks/kernels.h"

namespace longleaf::emulator {
namespace {

constexpr unsigned kWarp = 0xFFFFFFFF;

__device__ const int4* Misalign(const int4* pointer, bool shift) {
  return reinterpret_cast<const int4*>(reinterpret_cast<const int*>(pointer) + (shift ? 1 : 0));
}

__global__ void __launch_bounds__(kTile)
    ReverseKernel(const int4* in, int4* out, int tiles, Bug bug) {
  auto& stages = Smem<int4[2][kTile]>();
  const int t = static_cast<int>(threadIdx.x);
  const auto prefetch = [&](int tile) {
    CopyAsync16(stages[tile % 2] + t + (bug == Bug::kSharedOverrun ? 1 : 0),
                Misalign(in + tile * kTile + t, bug == Bug::kMisalignedCopy), tile < tiles);
    CommitCopies();
  };
  prefetch(0);
  for (int tile = 0; tile < tiles; ++tile) {
    prefetch(tile + 1);
    if (bug == Bug::kWrongWaitCount) {
      WaitCopies<2>();
    } else if (bug != Bug::kNoCopyWait) {
      WaitCopies<1>();
    }
    if (bug == Bug::kDivergentBarrier && t == 0) __syncwarp();
    if (bug != Bug::kNoBarrierAfterLoad) __syncthreads();
    out[tile * kTile + t + (bug == Bug::kGlobalOverrun ? 1 : 0)] =
        *Misalign(&stages[tile % 2][kTile - 1 - t], bug == Bug::kMisalignedLoad);
    if (bug != Bug::kNoBarrierBeforeReuse) __syncthreads();
  }
}

__global__ void WarpKernel(WarpResults* results) {
  const int t = static_cast<int>(threadIdx.x);
  WarpResults& r = results[t];
  r.broadcast = __shfl_sync(kWarp, t, 3, 8);
  r.up = __shfl_up_sync(kWarp, t, 2, 16);
  r.down = __shfl_down_sync(kWarp, t, 2, 16);
  r.butterfly = __shfl_xor_sync(kWarp, t, 5);
  r.half_sum = __reduce_add_sync(t % 32 < 16 ? 0x0000FFFF : 0xFFFF0000, t);
  r.any = __any_sync(kWarp, t == 40);
  r.all = __all_sync(kWarp, t != 40);
  r.block_count = __syncthreads_count(t % 4 == 0);
  r.block_or = __syncthreads_or(t == 40);
  r.block_and = __syncthreads_and(t != 40);
  r.ballot = __ballot_sync(kWarp, t % 2);
  r.match = __match_any_sync(kWarp, t / 4);
  if (t % 32 >= 5) return;
  r.after_exits = __popc(__ballot_sync(kWarp, 1)) * 100 + __syncthreads_count(1);
}

__global__ void SumKernel(unsigned long long* sum) {
  const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  atomicAdd(sum, (1ULL << 32) + block * blockDim.x * blockDim.y * blockDim.z + thread);
}

__global__ void FreshSmemKernel(int* out, size_t words) {
  int* smem = &Smem<int>();
  *out = smem[words - 1];
  smem[words - 1] = 7;
}

__global__ void AddKernel(const int* in, int* out, int addend) { *out = *in + addend; }

}  // namespace

cudaError_t ReverseTiles(const int4* in, int4* out, int tiles, Bug bug) {
  return Launch(ReverseKernel, {1, kTile, sizeof(int4[2][kTile])}, in, out, tiles, bug);
}

cudaError_t UseWarpIntrinsics(WarpResults* results, int threads) {
  return Launch(WarpKernel, {1, static_cast<unsigned>(threads)}, results);
}

cudaError_t SumIndices(unsigned long long* sum, dim3 grid, dim3 block) {
  return Launch(SumKernel, {grid, block}, sum);
}

cudaError_t ReadFreshSmem(int* out, size_t bytes, bool set_attribute) {
  if (set_attribute) {
    const cudaError_t error = cudaFuncSetAttribute(
        FreshSmemKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(bytes));
    if (error != cudaSuccess) return error;
  }
  return Launch(FreshSmemKernel, {2, 1, bytes}, out, bytes / sizeof(int));
}

cudaError_t Add(const int* in, int* out, int addend, cudaStream_t stream) {
  return Launch(AddKernel, {1, 1, 0, stream}, in, out, addend);
}

}  // namespace longleaf::emulator
